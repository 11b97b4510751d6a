// cuDNN's graph API, through NVIDIA's frontend. The host's compiler alone builds this file.
#include "runtime/cuda/cudnn_graphs.h"

#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <unordered_map>

namespace graphopt::runtime::cuda {
namespace {

namespace fe = cudnn_frontend;
using Graph = fe::graph::Graph;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;
using Note = fe::NumericalNote_t;

// A workspace enlarges every call's arena, so a convolution passes over engines that need more.
constexpr int64_t kMostWorkspace = int64_t{512} << 20;
// Beyond this many graphs of a kind, those that no plan uses are dropped.
constexpr size_t kMostKept = 2048;

void check(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS)
    throw std::runtime_error(std::string("cuDNN failed: ") + cudnnGetErrorString(status));
}

// Only one thread may use it at a time.
struct Handle {
  Handle() { check(cudnnCreate(&value)); }
  cudnnHandle_t value = nullptr;
  std::mutex mutex;
};

// The frontend counts from 1.
int64_t uid_of(size_t role) { return static_cast<int64_t>(role) + 1; }

class BuiltGraph final : public CudnnGraph {
 public:
  explicit BuiltGraph(Handle& handle) : handle_(handle) {}

  Graph graph;

  // Takes the first engine that cuDNN's heuristics propose, and that has none of the notes.
  bool build(const std::vector<Note>& unwanted, bool may_fall_back) {
    const std::scoped_lock lock(handle_.mutex);
    std::vector modes = {fe::HeurMode_t::A};
    if (may_fall_back) modes.push_back(fe::HeurMode_t::FALLBACK);
    if (graph.validate().is_bad() || graph.build_operation_graph(handle_.value).is_bad() ||
        graph.create_execution_plans(modes).is_bad())
      return false;
    graph.deselect_numeric_notes(unwanted);
    return graph.check_support().is_good() && graph.build_plans().is_good();
  }

  [[nodiscard]] size_t workspace_bytes() const override { return graph.get_workspace_size(); }

  void run(std::span<void* const> addresses, void* workspace, void* stream) const override {
    std::unordered_map<int64_t, void*> by_uid;
    for (size_t role = 0; role < addresses.size(); ++role) {
      if (addresses[role] != nullptr) by_uid[uid_of(role)] = addresses[role];
    }
    const std::scoped_lock lock(handle_.mutex);
    check(cudnnSetStream(handle_.value, static_cast<cudaStream_t>(stream)));
    if (auto status = graph.execute(handle_.value, by_uid, workspace); status.is_bad())
      throw std::runtime_error("cuDNN failed: " + status.get_message());
  }

 private:
  Handle& handle_;
};

fe::DataType_t data_type(Float type) {
  return std::array{fe::DataType_t::HALF, fe::DataType_t::BFLOAT16, fe::DataType_t::FLOAT,
                    fe::DataType_t::DOUBLE}[static_cast<size_t>(type)];
}

void set_types(Graph& graph, Float type) {
  const fe::DataType_t wide = data_type(type == Float::F64 ? type : Float::F32);
  graph.set_io_data_type(data_type(type))
      .set_intermediate_data_type(wide)
      .set_compute_data_type(wide);
}

// Declares a problem's tensors by their roles.
struct Tensors {
  Graph& graph;
  std::span<const CudnnTensor> all;

  [[nodiscard]] Tensor input(size_t role, fe::DataType_t type = fe::DataType_t::NOT_SET) const {
    return graph.tensor(fe::graph::Tensor_attributes()
                            .set_uid(uid_of(role))
                            .set_dim(all[role].sizes)
                            .set_stride(all[role].strides)
                            .set_data_type(type));
  }
  void output(const Tensor& tensor, size_t role) const {
    tensor->set_output(true)
        .set_uid(uid_of(role))
        .set_dim(all[role].sizes)
        .set_stride(all[role].strides);
  }
};

bool build(BuiltGraph& built, const CudnnConvolution& problem) {
  using enum CudnnConvolution::Role;
  Graph& graph = built.graph;
  set_types(graph, problem.type);
  const Tensors tensors{graph, problem.tensors};
  const auto window = [&](auto attributes) {
    attributes.set_padding(problem.padding)
        .set_stride(problem.stride)
        .set_dilation(problem.dilation);
    return attributes;
  };
  if (problem.result == Y) {
    tensors.output(graph.conv_fprop(tensors.input(X), tensors.input(W),
                                    window(fe::graph::Conv_fprop_attributes())),
                   Y);
  } else if (problem.result == X) {
    tensors.output(graph.conv_dgrad(tensors.input(Y), tensors.input(W),
                                    window(fe::graph::Conv_dgrad_attributes())),
                   X);
  } else {
    tensors.output(graph.conv_wgrad(tensors.input(Y), tensors.input(X),
                                    window(fe::graph::Conv_wgrad_attributes())),
                   W);
  }
  // These are the engines that eager passes over.
  std::vector unwanted = {Note::DOWN_CONVERT_INPUTS};
  if (problem.type == Float::F32 && !problem.allows_tf32) unwanted.push_back(Note::TENSOR_CORE);
  if (problem.is_deterministic) unwanted.push_back(Note::NONDETERMINISTIC);
  graph.deselect_workspace_greater_than(kMostWorkspace);
  return built.build(unwanted, /*may_fall_back=*/true);
}

template <class Attributes>
Attributes scoring(const Tensors& tensors, const CudnnAttention& problem) {
  using enum CudnnAttention::Role;
  Attributes attributes;
  attributes.set_attn_scale(problem.scale).set_causal_mask(problem.is_causal);
  if (problem.has(Mask)) attributes.set_bias(tensors.input(Mask));
  if (problem.has(Seed))
    attributes.set_dropout(problem.dropout, tensors.input(Seed, fe::DataType_t::INT64),
                           tensors.input(Offset, fe::DataType_t::INT64));
  return attributes;
}

bool build(BuiltGraph& built, const CudnnAttention& problem) {
  using enum CudnnAttention::Role;
  Graph& graph = built.graph;
  set_types(graph, problem.type);
  const Tensors tensors{graph, problem.tensors};
  const Tensor query = tensors.input(Query);
  const Tensor key = tensors.input(Key);
  const Tensor value = tensors.input(Value);
  if (problem.has(GradOut)) {
    auto attributes = scoring<fe::graph::SDPA_backward_attributes>(tensors, problem);
    attributes.set_deterministic_algorithm(problem.is_deterministic);
    const auto gradients =
        graph.sdpa_backward(query, key, value, tensors.input(Out), tensors.input(GradOut),
                            tensors.input(Logsumexp, fe::DataType_t::FLOAT), attributes);
    for (size_t i = 0; i < gradients.size(); ++i) tensors.output(gradients[i], GradQuery + i);
  } else {
    auto attributes = scoring<fe::graph::SDPA_attributes>(tensors, problem);
    attributes.set_generate_stats(problem.has(Logsumexp));
    const auto [out, logsumexp] = graph.sdpa(query, key, value, attributes);
    tensors.output(out, Out);
    if (problem.has(Logsumexp)) {
      tensors.output(logsumexp, Logsumexp);
      logsumexp->set_data_type(fe::DataType_t::FLOAT);
    }
  }
  return built.build({}, /*may_fall_back=*/false);
}

// Nothing here is destroyed at exit, when cuDNN may have gone first.
Handle& handle_of(int gpu) {
  static std::mutex mutex;
  static auto* const handles = new std::map<int, Handle>;
  const std::scoped_lock lock(mutex);
  return (*handles)[gpu];
}

template <class Problem>
std::shared_ptr<const CudnnGraph> find_or_build(const Problem& problem, int gpu) {
  static std::mutex mutex;
  static auto* const kept =
      new std::map<std::pair<int, Problem>, std::shared_ptr<const CudnnGraph>>;
  const std::scoped_lock lock(mutex);
  if (const auto found = kept->find({gpu, problem}); found != kept->end()) return found->second;
  if (kept->size() >= kMostKept)
    std::erase_if(*kept, [](const auto& entry) { return entry.second.use_count() <= 1; });
  auto built = std::make_shared<BuiltGraph>(handle_of(gpu));
  if (!build(*built, problem)) built.reset();
  return (*kept)[{gpu, problem}] = built;
}

}  // namespace

std::shared_ptr<const CudnnGraph> cudnn_graph(const CudnnConvolution& problem, int gpu) {
  return find_or_build(problem, gpu);
}

std::shared_ptr<const CudnnGraph> cudnn_graph(const CudnnAttention& problem, int gpu) {
  return find_or_build(problem, gpu);
}

}  // namespace graphopt::runtime::cuda
