#include "runtime/cuda/cudnn_attention.h"

#include "runtime/cuda/floats.h"
#include "runtime/cuda/staging.h"

namespace graphopt::runtime::cuda {
namespace {

using Role = CudnnAttention::Role;
using Operands = std::array<Operand, Role::Roles>;

constexpr i64 kWideElements = kWideAlignment / 2;

struct Described {
  Operands operands;
  Routines::Scoring scoring;
  Operand logsumexp_rest;  // present if the logsumexp comes in two parts
};

template <class Description>
Described describe(const Description& given) {
  Described described{.scoring = given.scoring};
  Operands& all = described.operands;
  all[Role::Query] = given.query;
  all[Role::Key] = given.key;
  all[Role::Value] = given.value;
  all[Role::Out] = given.out;
  // cuDNN broadcasts a mask only along dims of size 1.
  Operand& mask = all[Role::Mask] = given.mask;
  for (size_t dim = 0; mask.present && dim < 2; ++dim) {
    if (mask.strides[dim] == 0) mask.sizes[dim] = 1;
  }
  if (given.seed.present) {
    all[Role::Seed] = given.seed.viewed({1, 1, 1, 1}, {1, 1, 1, 1});
    all[Role::Seed].dtype = {kDLInt, 64, 1};
  }
  if (given.scoring.has_gradient) {
    const Operand& whole = given.logsumexp;
    const Operand first = whole.viewed({whole.sizes[0], whole.sizes[1], whole.sizes[2], 1},
                                       {whole.strides[0], whole.strides[1], whole.strides[2], 1});
    all[Role::Logsumexp] = first;
    if (whole.sizes.size() == 4) described.logsumexp_rest = first;
  }
  if constexpr (requires { given.grad_out; }) {
    all[Role::GradOut] = given.grad_out;
    all[Role::GradQuery] = given.grad_query;
    all[Role::GradKey] = given.grad_key;
    all[Role::GradValue] = given.grad_value;
  }
  return described;
}

bool may_suit_cudnn(const Described& described) {
  const auto& [all, scoring, rest] = described;
  const Operand& mask = all[Role::Mask];
  // A logsumexp in two parts stays exact under a huge but finite mask, and cuDNN's does not.
  const bool mask_suits =
      !mask.present || (!scoring.mask_fills && !scoring.hidden_rows_are_nan && !rest.present &&
                        mask.dtype.code == all[Role::Query].dtype.code && mask.dtype.bits == 16);
  // PyTorch too keeps a single key, and dropout for a single query, from cuDNN.
  return mask_suits && count_of(all[Role::Out].sizes) > 0 && all[Role::Query].sizes[3] > 0 &&
         all[Role::Key].sizes[2] > 1 &&
         (all[Role::Query].sizes[2] > 1 || !all[Role::Seed].present) && scoring.scale > 0;
}

CudnnTensor plain_layout(Role role, const Dims& sizes) {
  if (role == Role::Mask || role == Role::Logsumexp) return {sizes, row_major_strides(sizes)};
  return {sizes, dense_strides(sizes, {0, 2, 1, 3})};
}

bool has_wide_rows(const Operand& tensor) {
  for (size_t dim = 0; dim < 3; ++dim) {
    if (tensor.strides[dim] == 0 || tensor.strides[dim] % kWideElements != 0) return false;
  }
  return tensor.strides[3] == 1;
}

// With `keeps_strides`, operands whose rows are aligned stay where they are.
CudnnAttention problem_of(const Described& described, bool keeps_strides) {
  const auto& [all, scoring, rest] = described;
  CudnnAttention problem{float_of(all[Role::Query].dtype),
                         {},
                         static_cast<float>(scoring.scale),
                         static_cast<float>(scoring.dropout_probability),
                         scoring.is_causal,
                         scoring.is_deterministic};
  for (size_t role = 0; role < all.size(); ++role) {
    const Operand& tensor = all[role];
    if (!tensor.present) continue;
    problem.tensors[role] = plain_layout(static_cast<Role>(role), tensor.sizes);
    if (keeps_strides && role != Role::Mask && role != Role::Logsumexp && has_wide_rows(tensor))
      problem.tensors[role].strides = tensor.strides;
  }
  problem.tensors[Role::Offset] = problem.tensors[Role::Seed];
  return problem;
}

// It asks in the plain layouts, since forward does not know those of backward.
bool takes_both_directions(CudnnAttention problem, int gpu) {
  const auto with_gradients = [&](bool has_them) {
    for (const auto& [gradient, of] : {std::pair(Role::GradOut, Role::Out),
                                       {Role::GradQuery, Role::Query},
                                       {Role::GradKey, Role::Key},
                                       {Role::GradValue, Role::Value}})
      problem.tensors[gradient] = has_them ? problem.tensors[of] : CudnnTensor();
    return cudnn_graph(problem, gpu) != nullptr;
  };
  return with_gradients(false) && (!problem.has(Role::Logsumexp) || with_gradients(true));
}

class FusedAttention final : public Routine {
 public:
  FusedAttention(Described described, const CudnnAttention& problem,
                 std::shared_ptr<const CudnnGraph> graph)
      : described_(std::move(described)),
        graph_(std::move(graph)),
        first_result_(problem.has(Role::GradOut) ? Role::GradQuery : Role::Out) {
    for (size_t role = 0; role < staged_.size(); ++role) {
      if (described_.operands[role].present)
        staged_[role].emplace(described_.operands[role], problem.tensors[role], Dims(), scratch_);
    }
    offset_ = scratch_.reserve(sizeof(i64));
    workspace_ = scratch_.reserve(graph_->workspace_bytes());
  }

  [[nodiscard]] size_t scratch_bytes() const override { return scratch_.bytes(); }

  void run(void* const* data, std::byte* scratch) const override {
    std::array<void*, Role::Roles> addresses{};
    for_each_staged(data, [&](size_t role, const Staged& staged, void* real) {
      addresses[role] = staged.address(real, scratch);
      if (role < first_result_) staged.bring_in(real, scratch);
    });
    if (const Operand& seed = described_.operands[Role::Seed]; seed.present) {
      addresses[Role::Offset] = Scratch::at(scratch, offset_);
      clear(seed, addresses[Role::Offset]);
    }
    graph_->run(addresses, Scratch::at(scratch, workspace_), stream());
    for_each_staged(data, [&](size_t role, const Staged& staged, void* real) {
      if (role >= first_result_) staged.take_out(real, scratch);
    });
    // Forward writes that logsumexp densely, so its second part follows its first.
    if (const Operand& rest = described_.logsumexp_rest; rest.present && first_result_ == Role::Out)
      clear(rest, rest.in<f32>(data) + 1);
  }

 private:
  static void clear(const Operand& like, void* place) {
    StridedCopy(like.dtype, like.sizes, like.strides, like.strides).assign(nullptr, place);
  }

  template <class Visit>
  void for_each_staged(void* const* data, const Visit& visit) const {
    for (size_t role = 0; const std::optional<Staged>& staged : staged_) {
      if (staged) visit(role, *staged, described_.operands[role].in(data));
      ++role;
    }
  }

  Described described_;
  std::shared_ptr<const CudnnGraph> graph_;
  size_t first_result_;  // the roles before it are read
  Scratch scratch_;
  std::array<std::optional<Staged>, Role::Roles> staged_;
  size_t offset_ = 0;
  size_t workspace_ = 0;
};

}  // namespace

RoutinePointer make_cudnn_attention(const RoutineSpec& spec, bool is_gradient) {
  const int gpu = spec.device.device_id;
  const Described described = is_gradient ? describe(spec.read<Routines::AttentionGradient>())
                                          : describe(spec.read<Routines::Attention>());
  if (!may_suit_cudnn(described) || !takes_both_directions(problem_of(described, false), gpu))
    return nullptr;
  CudnnAttention problem = problem_of(described, true);
  if (!cudnn_graph(problem, gpu)) problem = problem_of(described, false);
  return std::make_unique<FusedAttention>(described, problem, cudnn_graph(problem, gpu));
}

}  // namespace graphopt::runtime::cuda
