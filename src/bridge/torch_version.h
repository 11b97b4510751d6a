#pragma once

#include <c10/util/Exception.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/version.h>

namespace graphopt::bridge {

// libtorch's C++ interface changes with each minor version, and the loader may not notice.
inline void check_torch_version() {
  const uint64_t found = aoti_torch_abi_version();
  const uint64_t major = found >> 56;
  const uint64_t minor = (found >> 48) & 0xff;
  TORCH_CHECK(major == TORCH_VERSION_MAJOR && minor == TORCH_VERSION_MINOR,
              "this part of graphopt was built for PyTorch ", TORCH_VERSION_MAJOR, ".",
              TORCH_VERSION_MINOR, ", but the process has loaded ", major, ".", minor,
              "; check that LD_LIBRARY_PATH names no other libtorch");
}

}  // namespace graphopt::bridge
