#include "rules/match/readings.h"

#include <algorithm>
#include <utility>

#include "ops/shapes.h"

namespace graphopt::rules {
namespace {

using ops::joined;
using ops::part;

// The most views that a match looks through, so that its cost does not grow with the graph.
constexpr size_t kLongestChain = 32;

bool is_reshape(const Node& node) { return node.is_view() && node.op().traits.reshape; }

std::optional<DimOrder> permutation(const Node& node) {
  if (!node.is_view() || !node.op().traits.permutation) return std::nullopt;
  const Call call = node.call();
  const int rank = node.result()->type().rank();
  DimOrder order = row_major(rank);
  if (rank < 2) return order;
  if (call.has("dims")) return call.dims("dims", rank);
  const bool names_dims = call.has("dim0");
  std::swap(order[names_dims ? call.dim("dim0", rank) : 0],
            order[names_dims ? call.dim("dim1", rank) : 1]);
  return order;
}

// Whether multiplying the two gives the batch dims of `sizes`.
bool broadcast_to(const Shape& a, const Shape& b, const Shape& sizes) {
  for (size_t back = 2; back < sizes.size(); ++back) {
    const auto has_it = [&](const Shape& shape) {
      return back < shape.size() && shape.rbegin()[back] == sizes.rbegin()[back];
    };
    if (!has_it(a) && !has_it(b)) return false;
  }
  return true;
}

// The operand of an expand that only repeats whole matrices.
Value* before_broadcast(Value* value) {
  const Node* node = value->producer();
  if (node == nullptr || node->op().family() != "aten.expand") return value;
  const Shape& from = source_of(*node)->type().sizes;
  const bool keeps_matrices =
      from.size() >= 2 && std::equal(from.end() - 2, from.end(), value->type().sizes.end() - 2);
  return keeps_matrices ? source_of(*node) : value;
}

// What an in-place op wrote, if `value` views just those elements again. Adds the nodes between.
Value* written_to(Value* value, std::vector<Node*>& nodes) {
  Node* view = value->producer();
  if (view == nullptr || !view->is_view()) return nullptr;
  Node* whole = value->base()->producer();
  if (whole == nullptr || !writes_back_view(*whole)) return nullptr;
  const TensorType& type = value->type();
  if (const Call write = whole->call(); whole->op().traits.addresses_storage) {
    if (write.syms("size") != type.sizes || write.syms("stride") != type.strides ||
        write.arg("storage_offset") != Arg(type.offset))
      return nullptr;
    for (const Value* step = value; step != whole->result(); step = source_of(*step->producer()))
      nodes.push_back(step->producer());
    nodes.push_back(whole);
    return write.value("src");
  }
  std::vector<Node*> steps = {view};
  Value* viewed = source_of(*view);
  if (Value* inner = written_to(viewed, steps)) viewed = inner;
  Node* scatter = viewed->producer();
  if (scatter == nullptr ||
      scatter->op().family() != std::string(view->op().family()) + "_scatter" ||
      !std::ranges::equal(std::span(view->args()).subspan(1),
                          std::span(scatter->args()).subspan(2)))
    return nullptr;
  nodes.insert(nodes.end(), steps.begin(), steps.end());
  nodes.push_back(scatter);
  return scatter->call().value("src");
}

}  // namespace

bool writes_back_view(const Node& node) {
  return node.op().name_space() == "aten" && node.op().base_name().ends_with("_scatter") &&
         node.call().has("src");
}

Value* source_of(const Node& node) { return node.args()[0].as<Value*>(); }

void add_steps(const Chain& chain, size_t end, std::vector<Node*>& nodes) {
  for (size_t i = 0; i < end; ++i) nodes.push_back(chain[i]->producer());
}

bool Reader::is_identity(const Node& node) const {
  if (node.results().size() != 1 || node.args().empty() || !node.args()[0].is<Value*>())
    return false;
  if (!node.is_view() && !node.is_pointwise()) return false;
  if (node.op().traits.detaches) return sees_through_detach_;
  if (!node.op().traits.may_be_identity) return false;
  const TensorType& from = source_of(node)->type();
  const TensorType& to = node.result()->type();
  return from.dtype == to.dtype && from.sizes == to.sizes && from.device == to.device;
}

Chain Reader::reshapes(Value* value) const {
  Chain chain = {value};
  while (chain.size() < kLongestChain) {
    const Node* node = chain.back()->producer();
    if (node == nullptr || !(is_reshape(*node) || is_identity(*node))) break;
    chain.push_back(source_of(*node));
  }
  return chain;
}

Chain Reader::permutations(Value* value, std::vector<DimOrder>& orders) const {
  Chain chain = {value};
  orders = {row_major(value->type().rank())};
  while (chain.size() < kLongestChain && chain.back()->producer() != nullptr) {
    const Node& node = *chain.back()->producer();
    DimOrder order = orders.back();
    if (const auto step = permutation(node)) {
      for (int& dim : order) dim = (*step)[dim];
    } else if (!is_identity(node) && !(is_reshape(node) && source_of(node)->type().sizes ==
                                                               node.result()->type().sizes)) {
      break;
    }
    chain.push_back(source_of(node));
    orders.push_back(std::move(order));
  }
  return chain;
}

Value* Reader::origin(Value* value, std::vector<Node*>& nodes) const {
  for (size_t rounds = 0; rounds < kLongestChain; ++rounds) {
    const Node* node = value->producer();
    if (node == nullptr || !(node->is_view() || is_identity(*node))) break;
    if (Value* written = written_to(value, nodes)) {
      value = written;
      continue;
    }
    Chain chain = reshapes(value);
    size_t end = chain.size() - 1;
    while (chain[end]->type().sizes != value->type().sizes) --end;
    if (end == 0) {
      std::vector<DimOrder> orders;
      chain = permutations(value, orders);
      for (end = chain.size() - 1; orders[end] != orders[0];) --end;
    }
    if (end == 0) break;
    add_steps(chain, end, nodes);
    value = chain[end];
  }
  return value;
}

bool Reader::are_equivalent(Value* a, Value* b, int depth, std::vector<Node*>& nodes) const {
  if (a == b) return true;
  if (a->type().dtype != b->type().dtype || a->type().sizes != b->type().sizes) return false;
  a = origin(a, nodes);
  b = origin(b, nodes);
  if (a == b) return true;
  Node* first = a->producer();
  Node* second = b->producer();
  if (depth == 0 || first == nullptr || second == nullptr || &first->op() != &second->op() ||
      !first->is_pure() || a->index() != b->index()) {
    return false;
  }
  nodes.insert(nodes.end(), {first, second});
  return are_equivalent(Arg(first->args()), Arg(second->args()), depth - 1, nodes);
}

bool Reader::are_equivalent(const Arg& a, const Arg& b, int depth,
                            std::vector<Node*>& nodes) const {
  if (a.is<Value*>() && b.is<Value*>())
    return are_equivalent(a.as<Value*>(), b.as<Value*>(), depth, nodes);
  if (!a.is<Arg::List>() || !b.is<Arg::List>()) return a == b;
  return std::ranges::equal(a.as<Arg::List>(), b.as<Arg::List>(), [&](const Arg& x, const Arg& y) {
    return are_equivalent(x, y, depth, nodes);
  });
}

// What `operand` was, with the given sizes, before it was flattened for the product.
Value* Reader::matrices(Value* operand, const Shape& sizes, std::vector<Node*>& nodes) const {
  const Chain chain = reshapes(operand);
  const auto has_sizes = [&](const Value* value) { return value->type().sizes == sizes; };
  size_t end = std::ranges::find_if(chain, has_sizes) - chain.begin();
  if (end == chain.size()) return nullptr;
  while (end + 1 < chain.size() && has_sizes(chain[end + 1]) &&
         std::ranges::count(chain[end]->users(), chain[end]->phase(), &Node::phase) == 1) {
    ++end;
  }
  add_steps(chain, end, nodes);
  return chain[end];
}

std::optional<Product> Reader::product(Value* value) const {
  const Chain chain = reshapes(value);
  Product found{.product = chain.back()->producer()};
  if (found.product == nullptr || !found.product->op().traits.matrix_product) return std::nullopt;
  const Call call = found.product->call();
  const std::vector<Value*> operands = found.product->operands();
  const Shape& sizes = value->type().sizes;
  const Shape& flat = chain.back()->type().sizes;
  if (sizes.empty() || sizes.back() != flat.back() || operands.size() < 2) return std::nullopt;
  if (call.has("beta")) {
    if (!call.arg("beta").is_number(1) || !call.arg("alpha").is_number(1)) return std::nullopt;
    found.addend = operands[0];
    if (sizes != flat && found.addend->type().rank() > 1) return std::nullopt;
  }
  add_steps(chain, chain.size(), found.nodes);
  Value* left = operands.rbegin()[1];
  Value* right = operands.back();
  const Sym& inner = left->type().sizes.back();
  found.left = matrices(left, joined(part(sizes, 0, sizes.size() - 1), {inner}), found.nodes);
  found.right = right;
  if (flat.size() == 3) {
    if (sizes.size() < 3 || sizes.rbegin()[1] != flat[1]) return std::nullopt;
    found.right =
        matrices(right, joined(part(sizes, 0, sizes.size() - 2), {inner, flat[2]}), found.nodes);
  }
  if (found.left == nullptr || found.right == nullptr) return std::nullopt;
  left = before_broadcast(found.left);
  right = before_broadcast(found.right);
  if (flat.size() == 3 && broadcast_to(left->type().sizes, right->type().sizes, sizes)) {
    if (left != found.left) found.nodes.push_back(std::exchange(found.left, left)->producer());
    if (right != found.right) found.nodes.push_back(std::exchange(found.right, right)->producer());
  }
  return found;
}

std::optional<Piece> read_piece(const Value& value) {
  const Node* node = value.producer();
  if (node == nullptr || !node->op().traits.slices) return std::nullopt;
  Piece piece{source_of(*node), node->call().dim("dim", value.type().rank())};
  const Sym& size = piece.source->type().sizes[piece.dim];
  if (node->call().has("step")) {
    const ops::SliceRange range = ops::slice_range(node->call(), size);
    piece.start = range.start;
    piece.step = range.step;
  }
  for (int i = 0; i < value.index(); ++i)
    piece.start = piece.start + node->result(i)->type().sizes[piece.dim];
  piece.end = piece.start + value.type().sizes[piece.dim] * piece.step;
  if (piece.step != 1) piece.end = min(piece.end, size);
  return piece;
}

}  // namespace graphopt::rules
