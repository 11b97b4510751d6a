#pragma once

namespace graphopt {

const char* version();
/// Of the PyTorch that graphopt was built against. It works with any of that minor version.
const char* torch_version();

}  // namespace graphopt
