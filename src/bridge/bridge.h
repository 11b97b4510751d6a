// The C interface of libgraphopt_torch, through which the compiler and compiled libraries call
// libtorch's dispatcher. Compiled libraries that users keep call these functions, so a function may
// be added here, but never changed.
//
// A call is JSON text:
//   {"op": "aten.sort.default", "tensors": 1, "args": [{"tensor": 0}, {"int_slot": 0}, false]}
// It lists every argument of the schema in order, spelled as in the graph format, except that
// {"tensor": i}, {"int_slot": i} and {"float_slot": i} stand for what is passed when it runs.
// "tensors" counts the tensors passed in. The op's tensor results follow those, with lists
// flattened and undefined tensors counted. An optional "names" has the parameters' declared names.
//
// A collective with "starts": true returns at once, and leaves its result unwritten. This thread
// later passes that tensor to a wait_tensor with "finishes": true, which gives the result.
//
// On a GPU, "host_results" lists the results that a store may hold on the host, if the op puts them
// there. "host_arguments" lists the arguments that the op reads on the host, unless a CUDA graph is
// being captured.
//
// Functions that return int give a graphopt_status, and on failure fill in `error`.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>

#include "graphopt/abi.h"

extern "C" {

struct GraphoptTorchCall;
struct GraphoptTorchStore;

// The op's schema, or null if none is registered. Valid until this thread's next call.
const char* graphopt_torch_schema(const char* op);

// The names of the op's torch.Tag values, separated by spaces, or null if no such op is registered.
// Only the tags that graphopt reads are named. Valid until this thread's next call.
const char* graphopt_torch_tags(const char* op);

// Whether the op is registered, and has an autograd kernel or is made of other ops.
int graphopt_torch_differentiates(const char* op);

// Returns null on failure.
GraphoptTorchCall* graphopt_torch_prepare(const char* call, graphopt_error* error);
void graphopt_torch_release(GraphoptTorchCall* call);

// Runs the op below autograd and autocast, and copies its results into the last tensors, after
// checking their dtypes and sizes. A result with a negative `ndim` is not wanted.
int graphopt_torch_run(const GraphoptTorchCall* call, const DLTensor* tensors, int tensor_count,
                       const int64_t* integers, const double* reals, graphopt_error* error);

// Names the tensors of the call that this thread is about to run, as a std::vector<at::Tensor>, or
// null for none; and returns those named before. While some are named, a custom op gets only
// tensors that it may keep by any means: views of these, and copies of the library's other memory.
const void* graphopt_torch_lend(const void* tensors);

// A store has `count` storages on the device, by number, for one call of a library. `lasts` says
// whether it is the caller's, who keeps it from forward to backward.
int graphopt_torch_open(int count, DLDevice device, GraphoptTorchStore** store, int* lasts,
                        graphopt_error* error);
void graphopt_torch_close(GraphoptTorchStore* store);
// Gives a storage's memory, after allocating it if it is not there.
int graphopt_torch_hold(GraphoptTorchStore* store, int number, int64_t bytes, void** data,
                        graphopt_error* error);
void graphopt_torch_drop(GraphoptTorchStore* store, int number);

// As graphopt_torch_run. `held` has each tensor's number in the store, or -1. The op gets a held
// operand's own storage, and the storage of a held result goes into the store.
int graphopt_torch_run_holding(GraphoptTorchStore* store, const int* held,
                               const GraphoptTorchCall* call, const DLTensor* tensors,
                               int tensor_count, const int64_t* integers, const double* reals,
                               graphopt_error* error);

struct GraphoptTorchOffer {
  void* held;  // a std::vector<c10::Storage>
  // A std::vector<at::Tensor> of new outputs or gradients, with undefined ones in between, and the
  // array that the library was given for them. An op's result may take the place of their memory.
  const void* results;
  DLTensor* described;
};

// Offers this to the next store that this thread opens, or with null withdraws the offer.
void graphopt_torch_offer(const GraphoptTorchOffer* offer);

// Gives the cudaStream_t on which this thread's ops on a GPU are queued.
int graphopt_torch_stream(DLDevice device, void** stream, graphopt_error* error);

// Runs the op's Meta kernel on tensors without data, and passes each result's type to `receive`;
// null for an undefined one.
int graphopt_torch_infer(const GraphoptTorchCall* call, const DLTensor* tensors,
                         const int64_t* integers, const double* reals,
                         void (*receive)(void* context, const DLTensor* result), void* context,
                         graphopt_error* error);
}
