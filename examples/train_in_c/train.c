/* Fits a compiled float32 classifier, (inputs, labels) -> loss, to one batch of random data. */
#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "graphopt/abi.h"

enum { CLASSES = 10, STEPS = 200 };
static const float learning_rate = 0.05f;

static _Noreturn void fail(const char* message) {
  fprintf(stderr, "error: %s\n", message);
  exit(EXIT_FAILURE);
}

static void check(graphopt_status status, const graphopt_error* error) {
  if (status != GRAPHOPT_OK) fail(error->message);
}

/* Everything lives until the program ends. */
static void* allocate(size_t bytes) {
  const size_t unit = GRAPHOPT_ARENA_ALIGNMENT;
  void* memory = aligned_alloc(unit, (bytes / unit + 1) * unit);
  if (memory == NULL) fail("out of memory");
  return memory;
}

static float uniform(void) { return (float)drand48() * 2 - 1; }

static int64_t element_count(const DLTensor* tensor) {
  int64_t count = 1;
  for (int dim = 0; dim < tensor->ndim; ++dim) count *= tensor->shape[dim];
  return count;
}

/* The address of the element that comes n-th in row-major order. */
static float* element(const DLTensor* tensor, int64_t n) {
  float* address = (float*)((char*)tensor->data + tensor->byte_offset);
  if (tensor->strides == NULL) return address + n;
  for (int dim = tensor->ndim - 1; dim >= 0; --dim) {
    address += n % tensor->shape[dim] * tensor->strides[dim];
    n /= tensor->shape[dim];
  }
  return address;
}

static float initial_value(const graphopt_port* port) {
  if (!(port->flags & GRAPHOPT_PARAMETER)) return uniform();
  if (port->rank > 1) return uniform() / sqrtf((float)port->example_shape[1]);
  return strstr(port->name, "weight") != NULL ? 1 : 0; /* a norm's scale, or a bias */
}

static DLTensor make_input(const graphopt_port* port) {
  DLTensor tensor = {.device = {kDLCPU, 0},
                     .ndim = port->rank,
                     .dtype = port->dtype,
                     .shape = (int64_t*)port->example_shape};
  const int is_label = port->dtype.code == kDLInt && port->dtype.bits == 64;
  const int is_float = port->dtype.code == kDLFloat && port->dtype.bits == 32;
  if (!is_label && !is_float) fail("expected only float32 and int64 inputs");
  const int64_t count = element_count(&tensor);
  tensor.data = allocate(count * port->dtype.bits / 8);
  for (int64_t n = 0; n < count; ++n) {
    if (is_label) {
      ((int64_t*)tensor.data)[n] = lrand48() % CLASSES;
    } else {
      *element(&tensor, n) = initial_value(port);
    }
  }
  return tensor;
}

static DLTensor* make_results(const graphopt_layout* layouts, int count) {
  DLTensor* tensors = allocate(count * sizeof *tensors);
  for (int i = 0; i < count; ++i) {
    tensors[i] = layouts[i].tensor;
    tensors[i].data = allocate(layouts[i].storage_bytes);
  }
  return tensors;
}

static const graphopt_library* load(const char* path) {
  void* handle = dlopen(path, RTLD_NOW);
  if (handle == NULL) fail(dlerror());
  const graphopt_entry_function entry = (graphopt_entry_function)dlsym(handle, GRAPHOPT_ENTRY_NAME);
  if (entry == NULL) fail("not a library that graphopt compiled");
  const graphopt_library* library = entry();
  if (library->abi_version < GRAPHOPT_ABI_VERSION) fail("the library is too old");
  if (library->output_count != 1 || library->tangent_count != 1 || library->outputs[0].rank != 0) {
    fail("expected a training graph whose one output is the loss");
  }
  return library;
}

static void descend(const graphopt_library* library, const graphopt_call* call) {
  for (int i = 0; i < library->gradient_count; ++i) {
    const DLTensor* parameter = &call->inputs[library->gradients[i].of];
    const int64_t count = element_count(parameter);
    for (int64_t n = 0; n < count; ++n) {
      *element(parameter, n) -= learning_rate * *element(&call->gradients[i], n);
    }
  }
}

int main(int argc, char** argv) {
  if (argc != 2) fail("usage: train_in_c ./LIBRARY.so");
  const graphopt_library* library = load(argv[1]);
  srand48(1);

  DLTensor* inputs = allocate(library->input_count * sizeof *inputs);
  for (int i = 0; i < library->input_count; ++i) inputs[i] = make_input(&library->inputs[i]);

  graphopt_error error;
  const graphopt_plan* plan = NULL;
  check(library->prepare(inputs, &plan, &error), &error);
  graphopt_call call = {.inputs = inputs,
                        .outputs = make_results(plan->outputs, library->output_count),
                        .tangents = make_results(plan->tangents, library->tangent_count),
                        .gradients = make_results(plan->gradients, library->gradient_count),
                        .arena = allocate(plan->arena_bytes)};
  *element(&call.tangents[0], 0) = 1;

  for (int step = 0; step <= STEPS; ++step) {
    call.seed = step;
    check(library->forward(plan, &call, &error), &error);
    if (step % 20 == 0) printf("step %3d  loss %.4f\n", step, *element(&call.outputs[0], 0));
    check(library->backward(plan, &call, &error), &error);
    descend(library, &call);
  }
  library->release(plan);
  return EXIT_SUCCESS;
}
