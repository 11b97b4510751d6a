// How the runtime calls a generated kernel. Generated source embeds this file.
#pragma once

namespace graphopt::runtime {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using f32 = float;
using f64 = double;
using i64 = __INT64_TYPE__;
using u64 = __UINT64_TYPE__;

struct KernelCall {
  void* const* data;
  const i64* integers;
  const double* reals;
  u64 seed;
  i64 first_column, end_column;  // only for an epilogue: the part of each row to compute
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

// Launches a kernel on a GPU, and returns a cudaError_t.
struct GridLaunch;
using LaunchFunction = int(const GridLaunch& launch);

}  // namespace graphopt::runtime

namespace graphopt::generated {
using namespace runtime;
}  // namespace graphopt::generated
