/* The C interface of a native kernel: a function that computes one op for a compiled library.
 * See docs/kernels.md. Later versions only append members to graphopt_kernel_call. */
#ifndef GRAPHOPT_KERNEL_H
#define GRAPHOPT_KERNEL_H

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*, readability-identifier-naming, performance-enum-size): this is C. */

#define GRAPHOPT_KERNEL_VERSION 1

/* But for lists, a value has the bits of Apache TVM-FFI's TVMFFIAny. */
enum {
  GRAPHOPT_NONE = 0,
  GRAPHOPT_INT = 1,
  GRAPHOPT_BOOL = 2,
  GRAPHOPT_REAL = 3,
  GRAPHOPT_DTYPE = 5,
  GRAPHOPT_TENSOR = 7,
  GRAPHOPT_TEXT = 8,
  GRAPHOPT_LIST = 63
};

typedef struct graphopt_value {
  int32_t kind;
  uint32_t count; /* of a list's items */
  union {
    int64_t integer; /* also a bool */
    double real;
    DLDataType dtype;
    /* Null for None. `data` is its first element, and `strides` is never null. */
    const DLTensor* tensor;
    const char* text;
    const struct graphopt_value* items;
  };
} graphopt_value;

/* Computes the indices from `begin` up to `end`. `worker` is below the call's `threads`. */
typedef void graphopt_task(void* context, int64_t begin, int64_t end, int32_t worker);

typedef struct {
  uint32_t version;
  int32_t arg_count, result_count;
  const graphopt_value* args; /* in the order of the op's schema */
  const DLTensor* results;    /* the caller's memory, which the kernel fills */

  /* A `prepare` function may set these three. They hold for every call at the same sizes. */
  size_t scratch_bytes;
  void* state;
  void (*release)(void* state);

  void* scratch; /* scratch_bytes on the tensors' device, aligned to 64, and not initialized */

  /* On the CPU: shares [0, count) among the library's threads, in pieces of at least `grain`. */
  int32_t threads;
  void (*parallel_for)(int64_t count, int64_t grain, graphopt_task* task, void* context);
  void* stream; /* on a GPU, the cudaStream_t on which to queue all work */

  char message[256]; /* why it failed */
} graphopt_kernel_call;

/* Returns 0, or after a failure anything else. Several threads may call it at once.
 * A `prepare` function has this type too. Its tensors have no data, and it has no scratch. */
typedef int graphopt_kernel(graphopt_kernel_call* call);

/* NOLINTEND(modernize-*, readability-identifier-naming, performance-enum-size) */

#ifdef __cplusplus
}
#endif

#endif
