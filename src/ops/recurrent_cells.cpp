// The pointwise halves of an LSTM's and a GRU's cell, which PyTorch fuses on a GPU. Forward leaves
// its gates side by side in a workspace for backward.
#include "ops/formula.h"

namespace graphopt::ops {
namespace {

using Values = std::vector<Value*>;
using X = const Operands&;

std::vector<Var> columns(const Var& x, int count) {
  const Sym width = floordiv(x.sizes()[1], count);
  std::vector<Var> parts;
  parts.reserve(count);
  for (int i = 0; i < count; ++i)
    parts.push_back(x("aten.slice.Tensor", {1, width * i, width * (i + 1)}));
  return parts;
}

Var side_by_side(X x, const Arg::List& parts, DType dtype) {
  return x.call("aten.cat", {parts, 1}).to(dtype);
}

Var sigmoid_slope(const Var& y) { return (-y + 1.0) * y; }
Var tanh_slope(const Var& y) { return -square(y) + 1.0; }

// A bias's gradient is the sum of the gates' rounded ones.
Value* bias_gradient(X x, const Var& of_gates) {
  return x.flag("has_bias") ? of_gates("aten.sum.dim_IntList", {0}) : of_gates.with(nullptr);
}

Values lstm_cell(X x) {
  const DType dtype = x.type("input_gates").dtype;
  const std::vector<Var> gates = columns((x.wide("input_gates") + x.wide("hidden_gates"))
                                             .plus_optional(x.wide("input_bias"))
                                             .plus_optional(x.wide("hidden_bias")),
                                         4);
  const Var input = gates[0]("aten.sigmoid");
  const Var forget = gates[1]("aten.sigmoid");
  const Var candidate = gates[2]("aten.tanh");
  const Var output = gates[3]("aten.sigmoid");
  const Var cell = forget * x.wide("cx") + input * candidate;
  return {(output * cell("aten.tanh")).to(dtype), cell.to(dtype),
          side_by_side(x, {input, forget, candidate, output}, dtype)};
}

Values lstm_cell_backward(X x) {
  const DType dtype = x.type("workspace").dtype;
  const std::vector<Var> gates = columns(x.wide("workspace"), 4);
  const Var& input = gates[0];
  const Var& forget = gates[1];
  const Var& candidate = gates[2];
  const Var& output = gates[3];
  const Var squashed = x.wide("cy")("aten.tanh");
  const Var of_hidden = x.has("grad_hy") ? x.wide("grad_hy") : squashed("aten.zeros_like");
  const Var of_cell = (of_hidden * output * tanh_slope(squashed)).plus_optional(x.wide("grad_cy"));
  const Var of_gates = side_by_side(
      x,
      {of_cell * candidate * sigmoid_slope(input), of_cell * x.wide("cx") * sigmoid_slope(forget),
       of_cell * input * tanh_slope(candidate), of_hidden * squashed * sigmoid_slope(output)},
      dtype);
  return {of_gates, (of_cell * forget).to(dtype), bias_gradient(x, of_gates)};
}

Values gru_cell(X x) {
  const DType dtype = x.type("input_gates").dtype;
  const std::vector<Var> given =
      columns(x.wide("input_gates").plus_optional(x.wide("input_bias")), 3);
  const std::vector<Var> hidden =
      columns(x.wide("hidden_gates").plus_optional(x.wide("hidden_bias")), 3);
  const Var before = x.wide("hx");
  const Var reset = (given[0] + hidden[0])("aten.sigmoid");
  const Var update = (given[1] + hidden[1])("aten.sigmoid");
  const Var candidate = (given[2] + reset * hidden[2])("aten.tanh");
  return {(candidate + update * (before - candidate)).to(dtype),
          side_by_side(x, {reset, update, candidate, before, hidden[2]}, dtype)};
}

Values gru_cell_backward(X x) {
  const DType dtype = x.type("workspace").dtype;
  const std::vector<Var> saved = columns(x.wide("workspace"), 5);
  const Var& reset = saved[0];
  const Var& update = saved[1];
  const Var& candidate = saved[2];
  const Var gradient = x.wide("grad_hy");
  const Var of_update = gradient * (saved[3] - candidate) * sigmoid_slope(update);
  const Var of_candidate = gradient * (-update + 1.0) * tanh_slope(candidate);
  const Var of_reset = of_candidate * saved[4] * sigmoid_slope(reset);
  const Var of_given = side_by_side(x, {of_reset, of_update, of_candidate}, dtype);
  const Var of_hidden = side_by_side(x, {of_reset, of_update, of_candidate * reset}, dtype);
  return {of_given, of_hidden, (gradient * update).to(dtype), bias_gradient(x, of_given),
          bias_gradient(x, of_hidden)};
}

}  // namespace

void define_recurrent_cells(OpTable& table) {
  define(table,
         {"_thnn_fused_lstm_cell(Tensor input_gates, Tensor hidden_gates, Tensor cx, Tensor? "
          "input_bias=None, Tensor? hidden_bias=None) -> (Tensor, Tensor, Tensor)"},
         formulas(lstm_cell));
  define(table,
         {"_thnn_fused_lstm_cell_backward_impl(Tensor? grad_hy, Tensor? grad_cy, Tensor cx, Tensor "
          "cy, Tensor workspace, bool has_bias) -> (Tensor, Tensor, Tensor)"},
         formulas(lstm_cell_backward));
  define(table,
         {"_thnn_fused_gru_cell(Tensor input_gates, Tensor hidden_gates, Tensor hx, Tensor? "
          "input_bias=None, Tensor? hidden_bias=None) -> (Tensor, Tensor)"},
         formulas(gru_cell));
  define(table,
         {"_thnn_fused_gru_cell_backward(Tensor grad_hy, Tensor workspace, bool has_bias) -> "
          "(Tensor, Tensor, Tensor, Tensor, Tensor)"},
         formulas(gru_cell_backward));
}

}  // namespace graphopt::ops
