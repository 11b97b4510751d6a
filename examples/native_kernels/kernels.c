/* RMS norm and SwiGLU in float32, forward and backward. llama.rules says when each is called. */
#include <math.h>
#include <string.h>

#include "graphopt/kernel.h"

/* Fewer elements than this are not worth waking a thread for. */
enum { GRAIN = 16384 };

static float* arg(const graphopt_kernel_call* call, int index) {
  return call->args[index].tensor->data;
}

static int64_t element_count(const DLTensor* tensor) {
  int64_t count = 1;
  for (int dim = 0; dim < tensor->ndim; ++dim) count *= tensor->shape[dim];
  return count;
}

/* The norm's weight is the argument at `weight`, and its rows are those of the first. */
static int64_t width_of(const graphopt_kernel_call* call, int weight) {
  return call->args[weight].tensor->shape[0];
}

static void for_rows(graphopt_kernel_call* call, int64_t width, graphopt_task* task) {
  if (width > 0)
    call->parallel_for(element_count(call->args[0].tensor) / width, GRAIN / width, task, call);
}

static void normalize_rows(void* context, int64_t begin, int64_t end, int32_t worker) {
  const graphopt_kernel_call* call = context;
  const int64_t width = width_of(call, 1);
  const float* restrict w = arg(call, 1);
  (void)worker;
  for (int64_t row = begin; row < end; ++row) {
    const float* restrict x = arg(call, 0) + row * width;
    float* restrict y = (float*)call->results[0].data + row * width;
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < width; ++i) squares += x[i] * x[i];
    const float scale = 1 / sqrtf(squares / (float)width + (float)call->args[2].real);
    for (int64_t i = 0; i < width; ++i) y[i] = x[i] * scale * w[i];
    ((float*)call->results[1].data)[row] = scale;
  }
}

/* (x, w, eps) -> (y, scale) */
int rms_norm(graphopt_kernel_call* call) {
  for_rows(call, width_of(call, 1), normalize_rows);
  return 0;
}

static void differentiate_rows(void* context, int64_t begin, int64_t end, int32_t worker) {
  const graphopt_kernel_call* call = context;
  const int64_t width = width_of(call, 2);
  const float* restrict w = arg(call, 2);
  float* restrict dw = (float*)call->scratch + worker * width;
  for (int64_t row = begin; row < end; ++row) {
    const float* restrict dy = arg(call, 0) + row * width;
    const float* restrict x = arg(call, 1) + row * width;
    float* restrict dx = (float*)call->results[0].data + row * width;
    const float scale = arg(call, 3)[row];
    float along = 0;
#pragma omp simd reduction(+ : along)
    for (int64_t i = 0; i < width; ++i) along += dy[i] * w[i] * x[i];
    along *= scale * scale / (float)width;
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) {
      dx[i] = (dy[i] * w[i] - x[i] * along) * scale;
      dw[i] += dy[i] * x[i] * scale;
    }
  }
}

/* Each thread sums its own part of the weight's gradient. */
int prepare_rms_norm_backward(graphopt_kernel_call* call) {
  call->scratch_bytes = sizeof(float) * call->threads * width_of(call, 2);
  return 0;
}

/* (dy, x, w, scale) -> (dx, dw) */
int rms_norm_backward(graphopt_kernel_call* call) {
  const int64_t width = width_of(call, 2);
  const float* parts = memset(call->scratch, 0, call->scratch_bytes);
  float* dw = call->results[1].data;
  for_rows(call, width, differentiate_rows);
  for (int64_t i = 0; i < width; ++i) {
    dw[i] = 0;
    for (int part = 0; part < call->threads; ++part) dw[i] += parts[part * width + i];
  }
  return 0;
}

/* With its own exponential, since a call of expf would keep the loops from being vectorized. */
static inline float sigmoid(float x) {
  const float rounder = 0x1.8p23f;
  const float t = -x < -87 ? -87 : -x > 87 ? 87 : -x;
  const float shifted = t * 1.44269504f + rounder;
  const float n = shifted - rounder;
  const float r = t - n * 0.693359375f + n * 2.12194440e-4f;
  const float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720));
  const float power = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * tail)));
  uint32_t bits;
  float two_to_n;
  memcpy(&bits, &shifted, sizeof bits);
  bits = (bits + 127) << 23;
  memcpy(&two_to_n, &bits, sizeof bits);
  return 1 / (1 + power * two_to_n);
}

static void gate_elements(void* context, int64_t begin, int64_t end, int32_t worker) {
  const graphopt_kernel_call* call = context;
  const float *gate = arg(call, 0), *up = arg(call, 1);
  float* y = call->results[0].data;
  (void)worker;
#pragma omp simd
  for (int64_t i = begin; i < end; ++i) y[i] = gate[i] * sigmoid(gate[i]) * up[i];
}

/* (gate, up) -> y */
int swiglu(graphopt_kernel_call* call) {
  call->parallel_for(element_count(&call->results[0]), GRAIN, gate_elements, call);
  return 0;
}

static void differentiate_elements(void* context, int64_t begin, int64_t end, int32_t worker) {
  const graphopt_kernel_call* call = context;
  const float *dy = arg(call, 0), *gate = arg(call, 1), *up = arg(call, 2);
  float *dgate = call->results[0].data, *dup = call->results[1].data;
  (void)worker;
#pragma omp simd
  for (int64_t i = begin; i < end; ++i) {
    const float s = sigmoid(gate[i]);
    dgate[i] = dy[i] * up[i] * s * (1 + gate[i] * (1 - s));
    dup[i] = dy[i] * gate[i] * s;
  }
}

/* (dy, gate, up) -> (dgate, dup) */
int swiglu_backward(graphopt_kernel_call* call) {
  call->parallel_for(element_count(&call->results[0]), GRAIN, differentiate_elements, call);
  return 0;
}
