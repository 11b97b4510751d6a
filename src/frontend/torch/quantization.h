// torchao's ops, which libtorch does not have, as the ATen ops that torchao defines them with.
#pragma once

#include <optional>
#include <string_view>

#include "frontend/torch/recorder.h"

namespace graphopt::readers {

// Nothing if `op` is not one of them.
std::optional<Results> expand_quantization(Recorder& recorder, std::string_view op,
                                           const Keywords& arguments);

}  // namespace graphopt::readers
