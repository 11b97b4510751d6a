// Calls a function that follows Apache TVM-FFI's convention, without that project's headers.
#pragma once

#include "graphopt/kernel.h"
#include "runtime/program.h"

namespace graphopt::runtime {

// The results follow the arguments, as its kernel libraries take them. Returns the status, and
// after a failure fills in the call's message.
int call_tvm_ffi(NativeSymbol* function, graphopt_kernel_call& call);

}  // namespace graphopt::runtime
