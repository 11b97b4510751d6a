// How the runtime calls a generated kernel. Generated source embeds this file.
#pragma once

namespace graphopt::runtime {

using i64 = __INT64_TYPE__;
using u64 = __UINT64_TYPE__;

struct KernelCall {
  void* const* data;
  const i64* integers;
  const double* reals;
  u64 seed;
};

struct Fault {
  const char* message;
  bool is_index;
  i64 index;
  i64 size;
};

// Computes rows [begin, end), which for a kernel with column reductions are its part number `part`.
// Returns false after filling in `fault`.
using KernelFunction = bool(const KernelCall& call, i64 begin, i64 end, i64 part, char* scratch,
                            Fault* fault);

}  // namespace graphopt::runtime
