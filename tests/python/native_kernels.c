/* The kernels of test_native_kernels.py. */
#include <stdlib.h>
#include <string.h>

#include "graphopt/kernel.h"

static int64_t count_of(const DLTensor* tensor) {
  int64_t count = 1;
  for (int dim = 0; dim < tensor->ndim; ++dim) count *= tensor->shape[dim];
  return count;
}

static void scale_some(void* context, int64_t begin, int64_t end, int32_t worker) {
  const graphopt_kernel_call* call = context;
  const float* x = call->args[0].tensor->data;
  float* y = call->results[0].data;
  const float factor = worker < call->threads ? (float)call->args[1].real : 0;
  for (int64_t i = begin; i < end; ++i) y[i] = x[i] * factor;
}

int scale(graphopt_kernel_call* call) {
  call->parallel_for(count_of(call->results), 4, scale_some, call);
  return 0;
}

int wrong_scale(graphopt_kernel_call* call) {
  scale(call);
  *(float*)call->results[0].data += 1;
  return 0;
}

int refuse(graphopt_kernel_call* call) {
  strcpy(call->message, "not today");
  return 1;
}

int add_to(graphopt_kernel_call* call) {
  float* total = call->args[0].tensor->data;
  const float* x = call->args[1].tensor->data;
  for (int64_t i = 0; i < count_of(call->args[0].tensor); ++i) total[i] += x[i];
  return 0;
}

/* (Tensor[] xs, int[] weights, Tensor? last, str word, bool flag, ScalarType dtype) */
int describe(graphopt_kernel_call* call) {
  const graphopt_value* args = call->args;
  float* facts = call->results[0].data;
  facts[0] = 0;
  for (uint32_t i = 0; i < args[0].count; ++i)
    facts[0] += *(float*)args[0].items[i].tensor->data * (float)args[1].items[i].integer;
  facts[1] = args[2].tensor == NULL ? -1 : *(float*)args[2].tensor->data;
  facts[2] = (float)strlen(args[3].text);
  facts[3] = (float)args[4].integer;
  facts[4] = args[5].dtype.bits;
  return 0;
}

int strides(graphopt_kernel_call* call) {
  memcpy(call->results[0].data, call->args[0].tensor->strides, 2 * sizeof(int64_t));
  return 0;
}

int prepare_numbering(graphopt_kernel_call* call) {
  static float preparations = 0;
  float* number = malloc(sizeof *number);
  *number = ++preparations;
  call->state = number;
  call->release = free;
  call->scratch_bytes = count_of(call->results) * sizeof(float);
  return 0;
}

/* Fills its result with the number of the preparation for these sizes. */
int numbering(graphopt_kernel_call* call) {
  float* scratch = call->scratch;
  for (int64_t i = 0; i < count_of(call->results); ++i) scratch[i] = *(float*)call->state;
  memcpy(call->results[0].data, scratch, call->scratch_bytes);
  return 0;
}

/* As TVM-FFI calls a function: the arguments, and then the results. */
/* NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming) */
int __tvm_ffi_scale(void* self, const graphopt_value* args, int32_t count, graphopt_value* result) {
  (void)self, (void)result;
  const float* x = args[0].tensor->data;
  float* y = args[2].tensor->data;
  for (int64_t i = 0; i < count_of(args[0].tensor); ++i) y[i] = x[i] * (float)args[1].real;
  return count == 3 ? 0 : -1;
}
