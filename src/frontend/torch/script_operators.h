// TorchScript's own operators do not pass through the dispatcher, so nothing records what they do.
// Only those that are known to have no other effect than their results may run.
#pragma once

#include <string_view>

namespace graphopt::readers {

// `kind` is as "aten::len". `takes_tensor` says whether one of its arguments is itself a tensor.
void refuse_unknown_operator(std::string_view kind, bool takes_tensor);

}  // namespace graphopt::readers
