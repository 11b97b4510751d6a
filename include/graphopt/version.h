#pragma once

namespace graphopt {

const char* version();
/// Of the PyTorch that this process would use, as docs/install.md finds it; or "none".
const char* torch_version();

}  // namespace graphopt
