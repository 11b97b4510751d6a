#include "passes/gpu_operands.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "ops/shapes.h"
#include "ops/var.h"
#include "passes/decomposition.h"

namespace graphopt {
namespace {

using ops::Var;

constexpr int64_t kRowBytes = 16;
// With fewer rows or columns, a product costs less than the copy that pads its operand.
constexpr int64_t kShortestSide = 128;

void replace(Builder& builder, Node& node, const std::vector<Value*>& replacements) {
  for (Value* result : node.results()) {
    if (result->is_used())
      builder.graph().replace_uses(result,
                                   conform(builder, replacements[result->index()], *result, 0));
  }
  builder.graph().erase(node);
}

int64_t missing(const Sym& size, DType dtype) {
  const int64_t multiple = kRowBytes / byte_size(dtype);
  return size.is_constant() ? (multiple - size.example() % multiple) % multiple : 0;
}

// Adds elements at the end of the last dim, and of the one before it.
Var padded(const Var& x, int64_t rows, int64_t columns, const Arg& fill = 0) {
  if (!x.is_present() || (rows == 0 && columns == 0)) return x;
  if (x.type().rank() == 1) return x("aten.constant_pad_nd", {Shape{0, columns}, fill});
  // A transposed matrix is padded as it lies, so that all products share one padded copy.
  const Node* view = static_cast<Value*>(x)->producer();
  if (x.type().rank() == 2 && view != nullptr && view->op().traits.permutation) {
    const Var source = x.with(view->operands()[0]);
    if (source.type().strides == x.type().strides) return padded(source, rows, columns);
    return padded(source, columns, rows)("aten.t");  // NOLINT(*-suspicious-call-argument)
  }
  return x("aten.constant_pad_nd", {Shape{0, columns, 0, rows}, fill});
}

Var cropped(Var x, const Shape& sizes) {
  for (int dim = 0; dim < x.type().rank(); ++dim) {
    if (x.sizes()[dim] != sizes[dim]) x = x("aten.slice.Tensor", {dim, 0, sizes[dim]});
  }
  return x;
}

bool has_contiguous_rows(const Var& matrix) { return matrix.type().strides.back() == 1; }

void pad_product(Node& node) {
  Builder builder(node);
  const Call call = node.call();
  const Var a(builder, call.value("a"));
  const Var b(builder, call.value("b"));
  const Sym& m = a.sizes()[a.type().rank() - 2];
  const Sym& k = a.sizes().back();
  const Sym& n = b.sizes().back();
  if (std::min({m.example(), k.example(), n.example()}) < kShortestSide) return;
  const int64_t rows = has_contiguous_rows(a) ? 0 : missing(m, a.dtype());
  const int64_t terms =
      has_contiguous_rows(a) || !has_contiguous_rows(b) ? missing(k, a.dtype()) : 0;
  const int64_t columns = missing(n, a.dtype());
  if (rows + terms + columns == 0) return;
  Var addend(builder, call.has("addend") ? call.value("addend") : nullptr);
  if (addend.is_present() && a.type().rank() == 2 && addend.type().strides[0] == 0) {
    // A bias stays a vector, which cuBLASLt adds for nothing.
    addend = padded(addend("aten.select.int", {0, 0}), 0, columns)("aten.expand",
                                                                   {Shape{m + rows, n + columns}});
  } else {
    addend = padded(addend, rows, columns);
  }
  const Var left = padded(a, rows, terms);
  const Var product = left("graphopt.matmul", {padded(b, terms, columns), addend});
  replace(builder, node, {cropped(product, node.result()->type().sizes)});
}

// The added classes get a bias of minus infinity, and so no probability.
void pad_classes(Node& node) {
  Builder builder(node);
  const Call call = node.call();
  const Var projection(builder, call.value("projection"));
  const Sym classes = projection.sizes()[1];
  const int64_t added = missing(classes, projection.dtype());
  if (added == 0) return;
  const Var bias = call.has("bias") ? projection.with(call.value("bias"))
                                    : projection("aten.new_zeros", {Shape{classes}});
  // The routine would take an added class for a valid target, but this lookup does not.
  const Var target = projection.with(builder.call("aten.arange", {classes}))(
      "aten.index_select", {0, call.arg("target")});
  const Var wide_projection = padded(projection, 0, added);
  std::vector<Value*> results =
      builder
          .add(node.op(), {call.arg("input"), wide_projection,
                           padded(bias, 0, added, -std::numeric_limits<double>::infinity()), target,
                           call.arg("row_weights")})
          ->results();
  for (Value*& result : results)
    result = cropped(bias.with(result), node.result(result->index())->type().sizes);
  replace(builder, node, results);
}

}  // namespace

void pad_products(Graph& graph, bool has_tf32_products) {
  for (Node* node : graph.nodes()) {
    const bool is_product = node->op().family() == "graphopt.matmul";
    if (node->is_opaque || (!is_product && node->op().family() != "graphopt.projected_row_losses"))
      continue;
    const DType dtype = node->operands()[0]->type().dtype;
    if (is_half(dtype) || (dtype == DType::F32 && has_tf32_products))
      is_product ? pad_product(*node) : pad_classes(*node);
  }
}

void separate_convolution_biases(Graph& graph) {
  for (Node* node : graph.nodes()) {
    if (node->op().family() != "graphopt.convolution" || !node->call().has("bias")) continue;
    Builder builder(*node);
    std::vector<Arg> args = node->args();
    const Var bias(builder, std::exchange(args[2], Arg()).as<Value*>());
    const Var plain = bias.with(builder.add(node->op(), std::move(args))->result());
    replace(
        builder, *node,
        {plain + bias.reshape(ops::replaced(Shape(plain.type().rank(), 1), 1, bias.sizes()[0]))});
  }
}

}  // namespace graphopt
