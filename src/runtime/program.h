// A compiled program as tables, which generated source fills in and the runtime walks. Generated
// source embeds this file, so it includes nothing heavy.
#pragma once

#include "runtime/kernel_call.h"

namespace graphopt::runtime {

class Device;
class Holder;
class RoutinePointer;
struct RoutineSpec;

using RoutineFactory = RoutinePointer(const RoutineSpec& spec);

template <class T>
struct Table {
  const T* data = nullptr;
  int count = 0;

  [[nodiscard]] const T* begin() const { return data; }
  [[nodiscard]] const T* end() const { return data + count; }
  const T& operator[](i64 index) const { return data[index]; }
};

// Entries of another table.
struct Range {
  int first = 0;
  int count = 0;
};

enum class Storage : unsigned char { Arena, Input, Output, Tangent, Gradient, Constant, Absent };

struct TensorEntry {
  Storage storage = Storage::Absent;
  int index = 0;                 // of the allocation, the input and so on
  unsigned char dtype_code = 0;  // as in DLPack
  unsigned char dtype_bits = 0;
  Range type;  // in the integers: the offset, the sizes and the strides; empty for a kernel's
  bool is_frozen = false;
};

struct PortEntry {
  const char* name;
  const char* type;
  TensorEntry tensor;
  unsigned flags;  // as in graphopt_port
  int of;
  int storage_bytes;       // in the integers
  int alias_group;         // inputs that were captured sharing storage have the same
  bool checks_offset;      // or, of an integer input, its value, which stands in the offset's place
  bool takes_any_strides;  // If so, an input with other strides than these is copied.
};

struct AllocationEntry {
  int bytes;  // in the integers
  int first_step;
  int last_step;
  int held = -1;  // its number in the Holder, if it lies there. The saved ones come first.
  int heir = -1;  // a gradient that may take its place, as the elements of one replace the other's
};

struct ConstantEntry {
  const void* data;
  i64 bytes;
};

// A user's function, whose real type graphopt/kernel.h or TVM-FFI gives.
using NativeSymbol = void();

struct NativeEntry {
  const char* name;
  NativeSymbol* run;
  NativeSymbol* prepare;  // or null
  bool is_tvm_ffi;
};

// In the shared library of that file name on this library's search path; or null.
NativeSymbol* find_kernel(const char* library, const char* name);

// NOLINTBEGIN(google-explicit-constructor)
union KernelEntry {
  constexpr KernelEntry(KernelFunction* kernel = nullptr) : on_host(kernel) {}
  constexpr KernelEntry(LaunchFunction* kernel) : on_gpu(kernel) {}
  constexpr KernelEntry(const NativeEntry* entry) : native(entry) {}
  KernelFunction* on_host;
  LaunchFunction* on_gpu;
  const NativeEntry* native;
};
// NOLINTEND(google-explicit-constructor)

struct StepEntry {
  KernelEntry kernel;            // for the routines that run generated and native kernels
  RoutineFactory* make_routine;  // null if the step reads a late symbol
  // These four are the routine's description, as description_encoding.h flattens it.
  Range tensors;
  Range integers;
  Range reals;
  const char* text;
  const char* origin;
  const char* name;
  int cost;  // in the integers: its FLOPs, and then its bytes
};

// A number that an input supplies, from which symbols are worked out.
struct Observation {
  enum class Of : unsigned char { Size, Stride, Offset, Value };
  int input;
  Of of;
  int dim;
};

// An integer that depends on the symbols.
struct Formula {
  int position;  // in the integers
  int value;     // among those that `evaluate` gives
};

// What `failed_guard` returns if it cannot compute a guard in 64 bits.
inline constexpr int kGuardOverflowed = -2;

struct Program {
  const char* description;
  u64 identity;
  const char* (*missing_extension)();
  const Device& (*device)();
  bool has_backward, forward_is_random, backward_is_random;
  Table<PortEntry> inputs, outputs, tangents, gradients;
  Table<StepEntry> steps;
  int frozen_steps;  // the first of forward's, which `freeze` runs instead
  int forward_steps;
  Table<TensorEntry> tensors;
  Table<AllocationEntry> allocations;
  Table<ConstantEntry> constants;
  Table<i64> integers;  // at the example sizes
  Table<Formula> formulas;
  int value_count, real_count;
  Table<const char*> symbols;  // those that the inputs give, and then the late ones
  Table<Observation> observations;
  Table<int> late_steps;  // for each late symbol, the step that reads it from its one tensor
  Table<const char*> guards;
  Table<const Program*> subprograms;
  void (*bind)(const i64* observed, i64* symbols);
  int (*failed_guard)(const i64* symbols, int stage);  // or -1; see Sizes::stage
  // Returns whether 64 bits hold all of those, and whatever the kernels divide or compare.
  bool (*evaluate)(const i64* symbols, i64* values, double* reals);
  Table<TensorEntry> saved;  // what forward leaves in the arena for backward
  bool has_checkpoints;
  Holder* (*open_holder)(int count, int context);  // null if the program has no use for one
  int held_count;
  int saved_held_count;  // These are the last of `saved`.
  unsigned varying;      // as in graphopt_library
  bool replays;          // whether its steps go through the device's Replayer
};

// Its programs have the same ports, and a call runs the first that accepts its sizes.
struct EntryPoint {
  const char* name;
  Table<const Program*> cases;
};

inline constexpr int kMostEntryPoints = 64;

struct Library {
  Table<EntryPoint> entry_points;
  bool has_weights_beside;  // as NAME.safetensors, for the library NAME.so
};

// The input that holds a whole step's learning rates. It is state, though no step writes it.
inline constexpr char kLearningRates[] = "optimizer.lr";

// The caller deletes it.
Holder* open_cpu_holder(int count, int context);
Holder* open_cuda_holder(int count, int context);

// An extension that the including file is compiled for and that this CPU lacks, or null.
static inline const char* missing_extension() {
#ifdef __x86_64__
// The compiler defines the macro as 1 if it may use the extension.
#define GRAPHOPT_QUOTED(text) #text
#define GRAPHOPT_CHECK(macro, name) \
  if (GRAPHOPT_QUOTED(macro)[0] == '1' && __builtin_cpu_supports(name) == 0) return name
  GRAPHOPT_CHECK(__SSE4_2__, "sse4.2");
  GRAPHOPT_CHECK(__SSE4A__, "sse4a");
  GRAPHOPT_CHECK(__AVX__, "avx");
  GRAPHOPT_CHECK(__AVX2__, "avx2");
  GRAPHOPT_CHECK(__FMA__, "fma");
  GRAPHOPT_CHECK(__F16C__, "f16c");
  GRAPHOPT_CHECK(__BMI2__, "bmi2");
  GRAPHOPT_CHECK(__FMA4__, "fma4");
  GRAPHOPT_CHECK(__XOP__, "xop");
  GRAPHOPT_CHECK(__AVXVNNI__, "avxvnni");
  GRAPHOPT_CHECK(__GFNI__, "gfni");
  GRAPHOPT_CHECK(__AVX512F__, "avx512f");
  GRAPHOPT_CHECK(__AVX512BW__, "avx512bw");
  GRAPHOPT_CHECK(__AVX512DQ__, "avx512dq");
  GRAPHOPT_CHECK(__AVX512VL__, "avx512vl");
  GRAPHOPT_CHECK(__AVX512VBMI__, "avx512vbmi");
  GRAPHOPT_CHECK(__AVX512VBMI2__, "avx512vbmi2");
  GRAPHOPT_CHECK(__AVX512VNNI__, "avx512vnni");
  GRAPHOPT_CHECK(__AVX512BITALG__, "avx512bitalg");
  GRAPHOPT_CHECK(__AVX512VPOPCNTDQ__, "avx512vpopcntdq");
  GRAPHOPT_CHECK(__AVX512BF16__, "avx512bf16");
  GRAPHOPT_CHECK(__AVX512FP16__, "avx512fp16");
#endif
  return nullptr;
}

}  // namespace graphopt::runtime
