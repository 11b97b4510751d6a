// Replays steps as CUDA graphs. A graph holds its tensors' addresses, so there is one for each set
// of addresses that comes again. PyTorch's allocator soon repeats itself in a loop, and then
// nothing is copied to fixed places, and no result is overwritten by the next call.
#include <algorithm>
#include <list>
#include <utility>

#include "runtime/cuda/context.h"

namespace graphopt::runtime::cuda {
namespace {

// For each run of steps: a few for each call that may await its backward.
constexpr size_t kMostRemembered = 16;

bool is_being_captured(cudaStream_t queue) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(queue, &status), "asking about a stream");
  return status != cudaStreamCaptureStatusNone;
}

template <class T>
using Owned = std::unique_ptr<T, cudaError_t (*)(T*)>;

// On a stream of its own, since the default stream cannot be captured.
Owned<CUgraphExec_st> capture(const std::function<void()>& queue) {
  cudaStream_t side = nullptr;
  check(cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking), "creating a stream");
  const Owned<CUstream_st> owned_stream(side, cudaStreamDestroy);
  graphopt_call moved = *running_call();
  moved.stream = side;
  check(cudaStreamBeginCapture(side, cudaStreamCaptureModeRelaxed), "starting a capture");
  const graphopt_call* real = std::exchange(running_call(), &moved);
  std::exception_ptr failure;
  try {
    queue();
  } catch (...) {
    failure = std::current_exception();
  }
  running_call() = real;
  cudaGraph_t graph = nullptr;
  const cudaError_t status = cudaStreamEndCapture(side, &graph);
  const Owned<CUgraph_st> owned_graph(graph, cudaGraphDestroy);
  if (failure) std::rethrow_exception(failure);
  check(status, "capturing a graph");
  cudaGraphExec_t runnable = nullptr;
  check(cudaGraphInstantiateWithFlags(&runnable, graph, 0), "instantiating a graph");
  return {runnable, cudaGraphExecDestroy};
}

class GraphReplayer final : public Replayer {
 public:
  void run(int first_step, std::span<void* const> addresses,
           const std::function<void()>& queue) override {
    if (is_being_captured(stream())) return queue();
    const graphopt_call& call = *running_call();
    const std::scoped_lock lock(mutex_);
    std::list<Seen>& recent = seen_[first_step];
    const auto found = std::ranges::find_if(recent, [&](const Seen& seen) {
      return seen.seed == call.seed && seen.device_seed == call.device_seed &&
             std::ranges::equal(seen.addresses, addresses);
    });
    if (found == recent.end()) {
      if (recent.size() == kMostRemembered) recent.pop_back();
      recent.push_front({{addresses.begin(), addresses.end()}, call.seed, call.device_seed});
      return queue();
    }
    recent.splice(recent.begin(), recent, found);
    if (!found->graph) found->graph = capture(queue);
    check(cudaGraphLaunch(found->graph.get(), stream()), "launching a graph");
  }

 private:
  struct Seen {
    std::vector<void*> addresses;
    uint64_t seed;
    const uint64_t* device_seed;
    Owned<CUgraphExec_st> graph{nullptr, cudaGraphExecDestroy};  // from the second time on
  };

  std::mutex mutex_;
  std::map<int, std::list<Seen>> seen_;  // by first step, the latest first
};

}  // namespace

std::unique_ptr<Replayer> make_graph_replayer() { return std::make_unique<GraphReplayer>(); }

}  // namespace graphopt::runtime::cuda
