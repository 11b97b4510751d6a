// A step of a loop program that the runtime performs, and no generated kernel.
#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "graphopt/op.h"
#include "loops/buffer.h"
#include "runtime/description_encoding.h"
#include "runtime/descriptions.h"

namespace graphopt {

using Routines = RoutineDescriptions<std::optional<Strided>, Sym, Real>;
using EncodedRoutine = EncodedDescription<std::optional<Strided>, Sym, Real>;

// Reads a size that comes from the data. The runtime does this itself, with no routine, and goes on
// with a plan for that size, so no step may move across this one.
struct BindSize {
  static constexpr std::string_view kName = "bind_size";
  static constexpr bool kCanFail = true;

  std::optional<Strided> value;  // one i64
  Sym symbol;
  std::optional<Sym> limit;  // the most that the symbol can be

  static auto reads(auto& d) { return std::tie(d.value); }
};

struct RoutineCall {
  std::variant<Routines::Matmul, Routines::QuantizedMatmul, Routines::GroupedMatmul,
               Routines::Convolution, Routines::ConvolutionInputGradient,
               Routines::ConvolutionWeightGradient, Routines::Attention,
               Routines::AttentionGradient, Routines::ProjectedLoss, Routines::EmbeddingBag,
               Routines::TopK, Routines::Copy, Routines::Combine, Routines::Cond,
               Routines::WhileLoop, Routines::TorchCall, Routines::NativeCall, BindSize>
      description;
  Sym flops;
  std::vector<int> updates;  // the buffers of those read tensors that it also writes
  std::shared_ptr<const NativeFunction> function;  // of a NativeCall
  // Of a TorchCall: whether its op may hold on to its operands, and whether it only starts a
  // collective, whose result then stands for that by its address.
  bool may_keep_operands = false;
  bool only_starts = false;

  template <class... Descriptions>
  [[nodiscard]] bool is() const {
    return (std::holds_alternative<Descriptions>(description) || ...);
  }

  [[nodiscard]] std::string_view name() const;
  [[nodiscard]] bool can_fail() const;
  // Visits those that are present: first the read ones, and then the written ones.
  void for_each_tensor(const std::function<void(const Strided&, bool is_written)>& visitor) const;
  // Each function gives the buffer that takes the place of another.
  void rename_buffers(const std::function<int(int)>& read, const std::function<int(int)>& written);
  [[nodiscard]] EncodedRoutine encoded() const;
};

}  // namespace graphopt
