#include "rules/builtin/loss_rules.h"

#include "support/format.h"

namespace graphopt::rules {
namespace {

// The op gives the gradients for a tangent of 1, since that is all but a factor of them. In f16
// they would underflow before a GradScaler's factor reached them.
constexpr std::string_view kMatch = R"(
{also}rule projected_loss(x: [{rows}, d], w: [d, classes], b: Tensor?, target: int64[n], weight: Tensor?,
                    reduction: int, ignored: int):
    {name} = x @ w + b
    y = nll_loss_forward({scores}, target, weight, reduction, ignored)[0]
    match   {more_outputs}y
    where   {dtypes} and not reduction == 0
    where   b == None or (b.shape == [classes] and b.dtype == x.dtype))";

constexpr std::string_view kLossAlone = R"(
    loss, dx, dw, db = graphopt::projected_loss(
        x{slice}.reshape([n, d]), w, b, target, weight, reduction, ignored, {logits})
    replace loss
    backward dy
    row_factors = masked_fill(dy.expand([n]), target == ignored, 0).unsqueeze(1)
    gradient x, w, b = [({dx}).to(x.dtype), (dw * dy).to(x.dtype), (db * dy).to(x.dtype)]
)";

// The logits' own gradient is added onto the loss's by the products themselves. If the caller gives
// it none, they then have nothing to write.
constexpr std::string_view kLossAndLogits = R"(
    rows_in = x.reshape([n, d])
    logits = mm(rows_in, w) if b == None else addmm(b, rows_in, w)
    loss, dx, dw, db = graphopt::projected_loss(rows_in, w, b, target, weight, reduction, ignored, logits)
    replace logits.reshape([*rows, classes]), loss
    backward dlogits, dy
    g = dlogits.reshape([n, classes])
    row_factors = masked_fill(dy.expand([n]), target == ignored, 0).unsqueeze(1)
    whole_dx = graphopt::{product}(g, w.T, dx * row_factors{wide})
    whole_dw = (graphopt::{product}(g.T, rows_in, dw.T * dy{wide}).T if w.stride(0) == 1 else
                graphopt::{product}(rows_in.T, g, dw * dy{wide}))
    whole_db = db * dy + g.to(db.dtype).sum([0])
    gradient x, w, b = [whole_dx.reshape(x.shape).to(x.dtype), whole_dw.to(x.dtype), whole_db.to(x.dtype)]
)";

enum class Logits : uint8_t { Private, WithoutLastToken, Read, Differentiated };

// From bf16, autocast or the model put a cast before the softmax or after it.
std::string scores_of(std::string_view name, std::string_view slice, bool is_bf16) {
  const auto softmax = [&](std::string_view first_cast, std::string_view second_cast) {
    return fmt::format("_log_softmax({}{}{}.reshape([n, classes]){}, -1, False)", name, first_cast,
                       slice, second_cast);
  };
  constexpr std::string_view kCast = ".to(float32)";
  if (!is_bf16) return softmax("", "");
  return fmt::format("either({}, either({}, {}{}))", softmax(kCast, ""), softmax("", kCast),
                     softmax("", ""), kCast);
}

std::string rule_for(Logits logits, bool is_bf16, bool is_first) {
  const bool is_sliced = logits == Logits::WithoutLastToken;
  const std::string_view name = logits >= Logits::Read ? kSharedLogits : "whole";
  const std::string_view slice = is_sliced ? "[:, :-1]" : "";
  const std::string match = fmt::format(
      kMatch, fmt::arg("also", is_first ? "" : "also "), fmt::arg("name", name),
      fmt::arg("rows", is_sliced ? "batch, tokens" : "*rows"),
      fmt::arg("scores", scores_of(name, slice, is_bf16)),
      fmt::arg("more_outputs", logits == Logits::Differentiated ? fmt::format("{}, ", name) : ""),
      fmt::arg("dtypes", is_bf16 ? "x.dtype == bfloat16 and y.dtype == float32"
                                 : "(x.dtype == float32 or x.dtype == float64)"));
  if (logits == Logits::Differentiated) {
    return match + fmt::format(kLossAndLogits,
                               fmt::arg("product", is_bf16 ? "mixed_matmul" : "matmul"),
                               fmt::arg("wide", is_bf16 ? ", float32" : ""));
  }
  return match +
         fmt::format(
             kLossAlone, fmt::arg("slice", slice),
             fmt::arg("logits", logits == Logits::Read
                                    ? fmt::format("{}.reshape([n, classes])", name)
                                    : "None"),
             fmt::arg("dx",
                      is_sliced
                          ? "pad((dx * row_factors).reshape([batch, tokens - 1, d]), [0, 0, 0, 1])"
                          : "(dx * row_factors).reshape(x.shape)"));
}

}  // namespace

std::string projected_loss_rules(const std::set<std::string_view>& present, bool is_for_gpu) {
  std::string text;
  for (const Logits logits :
       {Logits::Private, Logits::WithoutLastToken, Logits::Read, Logits::Differentiated}) {
    if ((logits == Logits::WithoutLastToken && !present.contains("aten.slice")) ||
        (logits >= Logits::Read && is_for_gpu))
      continue;
    text += rule_for(logits, false, text.empty());
    if (present.contains("aten._to_copy")) text += rule_for(logits, true, false);
  }
  return text;
}

}  // namespace graphopt::rules
