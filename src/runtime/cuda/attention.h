// The attention routines. A library instantiates them only for the dtypes that it has.
#pragma once

#include <algorithm>

#include "runtime/cuda/attention_kernels.h"
#include "runtime/cuda/context.h"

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

  static constexpr size_t kQuery = kIsGradient ? 1 : 0;
  enum : uint8_t { Key = kQuery + 1, Value, Mask, Seed, Out, Logsumexp };

 public:
  explicit AttentionRoutine(const RoutineSpec& spec) : has_seed_(spec.operands.at(Seed).present) {
    tensors_ = {&Call::query, &Call::key, &Call::value,    &Call::mask,
                nullptr,      &Call::out, &Call::logsumexp};
    if (kIsGradient) {
      tensors_.insert(tensors_.begin(), &Call::grad_out);
      tensors_.insert(tensors_.end(), {&Call::grad_query, &Call::grad_key, &Call::grad_value});
    }
    for (size_t i = 0; i < tensors_.size(); ++i) {
      const Operand& operand = spec.operands.at(i);
      if (!operand.present) tensors_[i] = nullptr;
      if (tensors_[i] != nullptr) std::ranges::copy(operand.strides, (call_.*tensors_[i]).strides);
    }
    const auto size = [&](size_t operand, size_t dim) {
      const i64 value = spec.operands[operand].sizes.at(dim);
      if (value > INT32_MAX - kTile) throw std::length_error("an attention is too large");
      return static_cast<int>(value);
    };
    call_.batch = size(kQuery, 0);
    call_.heads = size(kQuery, 1);
    call_.queries = size(kQuery, 2);
    call_.depth = size(kQuery, 3);
    call_.key_heads = size(Key, 1);
    call_.keys = size(Key, 2);
    call_.value_depth = size(Value, 3);
    if (spec.operands[Mask].present) call_.mask_type = float_of(spec.operands[Mask].dtype);
    call_.is_causal = spec.integers.at(0) != 0;
    call_.mask_fills = spec.integers.at(1) != 0;
    call_.hidden_rows_are_nan = spec.integers.at(2) != 0 && call_.keys > 0;
    call_.splits_logsumexp = spec.operands[Logsumexp].sizes.size() == 4;
    call_.scale = spec.reals.at(0);
    call_.dropout = spec.reals.at(1);
    call_.deltas = {nullptr, {i64{call_.heads} * call_.queries, call_.queries, 1}};
  }

  [[nodiscard]] size_t scratch_bytes() const override {
    return kIsGradient ? sizeof(f64) * call_.batch * call_.deltas.strides[0] : 0;
  }

  void run(void* const* data, std::byte* scratch) const override {
    Call call = call_;
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (tensors_[i] != nullptr) (call.*tensors_[i]).data = data[i];
    }
    if (has_seed_) call.seed = static_cast<const u32*>(data[Seed]);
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
  template <AttentionPart kPart>
  static void start(Call call, int heads, int rows, int columns) {
    call.column_tiles = static_cast<int>(blocks_for(columns, kTile));
    launch(attention<kType, kPart>,
           i64{call.batch} * heads * blocks_for(rows, kTile) * call.column_tiles, kTileThreads,
           call);
  }

  Call call_{};
  std::vector<Heads Call::*> tensors_;  // by operand
  bool has_seed_;
};

}  // namespace graphopt::runtime::cuda
