/* unload OPENMP.so LIBRARY.so: calls and unloads a library of one f32 input and one output. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

#include "graphopt/abi.h"

static void* allocate(size_t bytes) { return aligned_alloc(4096, (bytes / 4096 + 1) * 4096); }

static void call(const graphopt_library* library) {
  static float elements[1 << 16];
  const graphopt_port* port = library->inputs;
  const DLTensor input = {.data = elements,
                          .device = {kDLCPU, 0},
                          .ndim = port->rank,
                          .dtype = port->dtype,
                          .shape = (int64_t*)port->example_shape};
  const graphopt_plan* plan = NULL;
  graphopt_error error;
  assert(library->prepare(&input, &plan, &error) == GRAPHOPT_OK);
  DLTensor output = plan->outputs[0].tensor;
  output.data = allocate(plan->outputs[0].storage_bytes);
  const graphopt_call tensors = {
      .inputs = &input, .outputs = &output, .arena = allocate(plan->arena_bytes)};
  assert(library->forward(plan, &tensors, &error) == GRAPHOPT_OK);
  library->release(plan);
}

int main(int argc, char** argv) {
  assert(argc == 3);
  for (int round = 0; round < 3; ++round) {
    /* Loading this one first makes it the library's, whichever its search path would find. */
    void* openmp = dlopen(argv[1], RTLD_NOW);
    void* handle = dlopen(argv[2], RTLD_NOW);
    assert(openmp != NULL && handle != NULL);
    dlclose(openmp);
    call(((graphopt_entry_function)dlsym(handle, GRAPHOPT_ENTRY_NAME))());
    dlclose(handle);
    assert(dlopen(argv[2], RTLD_NOW | RTLD_NOLOAD) == NULL);
    usleep(50000); /* for OpenMP's idle threads to run */
  }
  return 0;
}
