#pragma once

#include "codegen/cpu/expr_emitter.h"
#include "codegen/kernel.h"

namespace graphopt::cpu {

struct KernelSource {
  std::string body;  // of a runtime::KernelFunction; equal bodies are compiled once
  KernelArguments arguments;
  Sym scratch_bytes;  // per thread
};

// `kernel` has been scheduled.
KernelSource emit_kernel(const Kernel& kernel);

}  // namespace graphopt::cpu
