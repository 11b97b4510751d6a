/* A linear layer whose weight is in int8, with a scale for each of its rows. */
#include "graphopt/kernel.h"

static void compute_columns(void* context, int64_t begin, int64_t end, int32_t worker) {
  const graphopt_kernel_call* call = context;
  const DLTensor *input = call->args[0].tensor, *weight = call->args[1].tensor;
  const DLTensor* bias = call->args[3].tensor;
  const int64_t columns = weight->shape[0], depth = weight->shape[1];
  int64_t rows = 1;
  for (int dim = 0; dim < input->ndim - 1; ++dim) rows *= input->shape[dim];
  (void)worker;
  for (int64_t column = begin; column < end; ++column) {
    const int8_t* w = (const int8_t*)weight->data + column * depth;
    const float scale = ((const float*)call->args[2].tensor->data)[column];
    const float shift = bias != NULL ? ((const float*)bias->data)[column] : 0;
    for (int64_t row = 0; row < rows; ++row) {
      const float* x = (const float*)input->data + row * depth;
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int64_t i = 0; i < depth; ++i) sum += x[i] * (float)w[i];
      ((float*)call->results[0].data)[row * columns + column] = sum * scale + shift;
    }
  }
}

/* (x, weight, scale, bias) -> y */
int int8_linear(graphopt_kernel_call* call) {
  call->parallel_for(call->args[1].tensor->shape[0], 64, compute_columns, call);
  return 0;
}
