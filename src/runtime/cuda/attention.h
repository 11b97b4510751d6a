// The attention routines. A library instantiates them only for the dtypes that it has.
#pragma once

#include <algorithm>

#include "runtime/cuda/attention_kernels.h"
#include "runtime/cuda/context.h"
#include "runtime/cuda/cudnn_attention.h"

namespace graphopt::runtime::cuda {

enum class AttentionPart : uint8_t { Output, Deltas, QueryGradient, KeyAndValueGradients };

template <Float kType, AttentionPart kPart>
__global__ void __launch_bounds__(kTileThreads, 1) attention(const AttentionCall call) {
  using Kernels = Attention<kType>;
  if constexpr (kPart == AttentionPart::Deltas) {
    Kernels::find_deltas(call);
  } else {
    __shared__ Stage<typename Kernels::T> stage;
    if constexpr (kPart == AttentionPart::Output) Kernels::attend(call, stage);
    if constexpr (kPart == AttentionPart::QueryGradient)
      Kernels::differentiate_queries(call, stage);
    if constexpr (kPart == AttentionPart::KeyAndValueGradients)
      Kernels::differentiate_keys_and_values(call, stage);
  }
}

template <Float kType, bool kIsGradient>
class AttentionRoutine final : public Routine {
  using Call = AttentionCall;
  using Description =
      std::conditional_t<kIsGradient, Routines::AttentionGradient, Routines::Attention>;

 public:
  explicit AttentionRoutine(const RoutineSpec& spec) {
    const auto given = spec.read<Description>();
    pass(given.query, &Call::query);
    pass(given.key, &Call::key);
    pass(given.value, &Call::value);
    pass(given.mask, &Call::mask);
    pass(given.out, &Call::out);
    pass(given.logsumexp, &Call::logsumexp);
    if constexpr (kIsGradient) {
      pass(given.grad_out, &Call::grad_out);
      pass(given.grad_query, &Call::grad_query);
      pass(given.grad_key, &Call::grad_key);
      pass(given.grad_value, &Call::grad_value);
    }
    seed_ = given.seed;
    const auto size = [](const Operand& operand, size_t dim) {
      const i64 value = operand.sizes.at(dim);
      if (value > INT32_MAX - kTile) throw std::length_error("an attention is too large");
      return static_cast<int>(value);
    };
    call_.batch = size(given.query, 0);
    call_.heads = size(given.query, 1);
    call_.queries = size(given.query, 2);
    call_.depth = size(given.query, 3);
    call_.key_heads = size(given.key, 1);
    call_.keys = size(given.key, 2);
    call_.value_depth = size(given.value, 3);
    if (given.mask.present) call_.mask_type = float_of(given.mask.dtype);
    call_.is_causal = given.scoring.is_causal;
    call_.mask_fills = given.scoring.mask_fills;
    call_.hidden_rows_are_nan = given.scoring.hidden_rows_are_nan && call_.keys > 0;
    call_.splits_logsumexp = given.logsumexp.sizes.size() == 4;
    call_.scale = given.scoring.scale;
    call_.dropout = given.scoring.dropout_probability;
    call_.deltas = {nullptr, {i64{call_.heads} * call_.queries, call_.queries, 1}};
  }

  [[nodiscard]] size_t scratch_bytes() const override {
    return kIsGradient ? sizeof(f64) * call_.batch * call_.deltas.strides[0] : 0;
  }

  void run(void* const* data, std::byte* scratch) const override {
    Call call = call_;
    for (const Passed& tensor : tensors_) (call.*tensor.field).data = data[tensor.slot];
    call.seed = seed_.in<const u32>(data);
    call.deltas.data = scratch;
    if constexpr (kIsGradient) {
      start<AttentionPart::Deltas>(call, call.heads, call.queries, 1);
      start<AttentionPart::QueryGradient>(call, call.heads, call.queries, call.depth);
      start<AttentionPart::KeyAndValueGradients>(call, call.key_heads, call.keys,
                                                 std::max(call.depth, call.value_depth));
    } else {
      start<AttentionPart::Output>(call, call.heads, call.queries, std::max(call.value_depth, 1));
    }
  }

 private:
  struct Passed {
    size_t slot;
    Heads Call::* field;
  };

  // Puts the operand's strides in the kernels' parameter, and notes where its address goes.
  void pass(const Operand& operand, Heads Call::* field) {
    if (!operand.present) return;
    std::ranges::copy(operand.strides, (call_.*field).strides);
    tensors_.push_back({operand.slot, field});
  }

  template <AttentionPart kPart>
  static void start(Call call, int heads, int rows, int columns) {
    call.column_tiles = static_cast<int>(ceil_div(columns, kTile));
    launch(attention<kType, kPart>,
           i64{call.batch} * heads * ceil_div(rows, kTile) * call.column_tiles, kTileThreads, call);
  }

  Call call_{};
  std::vector<Passed> tensors_;
  Operand seed_;
};

// The own kernels are for what cuDNN does not take, which includes all of f32 and f64.
template <Float kType, bool kIsGradient>
RoutinePointer make_attention(const RoutineSpec& spec) {
  if constexpr (kType < Float::F32) {
    if (RoutinePointer fused = make_cudnn_attention(spec, kIsGradient)) return fused;
  }
  return std::make_unique<AttentionRoutine<kType, kIsGradient>>(spec);
}

}  // namespace graphopt::runtime::cuda
