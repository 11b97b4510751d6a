// Ops that read or write at positions held in a tensor.
#include <algorithm>
#include <unordered_set>

#include "ops/expansion.h"
#include "ops/gathered.h"
#include "ops/valid_calls.h"
#include "ops/var.h"

namespace graphopt::ops {
namespace {

void require_indices(const TensorType& type) {
  if (type.dtype == DType::Bool || type.dtype == DType::U8)
    fail<UnsupportedError>("indexing by a mask");
  if (!is_integer(type.dtype)) fail("indices must be integers, not {}", type);
}

Sym checked(Lowering& lowering, const Node& node, const Expr& index, const Sym& size,
            bool wraps = false) {
  return lowering.checked_index(index, size, wraps, short_op_name(node.op()));
}

// Reads at checked indices. An element that does not depend on one, as that of a filled or an
// expanded tensor does not, would lose its check, so the check is attached to it.
Expr read_checked(Lowering& lowering, const Value* source, const Index& position) {
  Expr element = lowering.read(source, position);
  std::unordered_set<const ExprNode*> used;
  for_each_node(element, [&](const ExprNode& node) { used.insert(&node); });
  std::vector<Expr> operands = {element, constant(1, DType::Bool)};
  for (const Sym& index : position) {
    const Expr value = lowering.index_value(index);
    std::ranges::copy_if(value->operands, std::back_inserter(operands),
                         [&](const Expr& check) { return !used.contains(check.get()); });
  }
  if (operands.size() == 2) return element;
  return Expr(
      {.kind = ExprNode::Kind::Require, .dtype = element->dtype, .operands = std::move(operands)});
}

// A 0-dim tensor is indexed as if it had one element.
Sym size_along(const TensorType& type, int dim) { return type.rank() == 0 ? 1 : type.sizes[dim]; }

TensorType embedding_type(const Call& call) {
  const TensorType& weight = call.type("weight");
  require_rank(weight, 2, 2);
  require_indices(call.type("indices"));
  return contiguous_type(weight.dtype, joined(call.type("indices").sizes, {weight.sizes[1]}));
}

Expr embedding_element(Lowering& lowering, const Node& node, const Index& index) {
  const Call call = node.call();
  const Expr row = lowering.read(call.value("indices"), part(index, 0, index.size() - 1));
  return read_checked(lowering, call.value("weight"),
                      {checked(lowering, node, row, call.type("weight").sizes[0]), index.back()});
}

Types infer_embedding_backward(const Call& call) {
  const TensorType& gradient = call.type("grad_output");
  const TensorType& indices = call.type("indices");
  require_indices(indices);
  require_rank(gradient, indices.rank() + 1, indices.rank() + 1);
  require_same_sizes(call, part(gradient.sizes, 0, indices.rank()), indices.sizes);
  return {contiguous_type(gradient.dtype, {call.sym("num_weights"), gradient.sizes.back()})};
}

void lower_embedding_backward(Lowering& lowering, const Node& node) {
  const Call call = node.call();
  const TensorType& gradient = call.type("grad_output");
  const auto row = [&](const Index& index) {
    return cast(lowering.read(call.value("indices"), part(index, 0, index.size() - 1)), DType::I64);
  };
  lowering.scatter(
      node.result(), nullptr,
      {.sizes = gradient.sizes,
       .colliding_dims = dim_range(0, gradient.rank() - 1),
       .position = [&](const Index& index) -> Index {
         return {checked(lowering, node, row(index), call.sym("num_weights")), index.back()};
       },
       .value =
           [&](const Index& index) {
             return select(row(index) == integer(call.sym("padding_idx")), zero_of(node),
                           lowering.read(call.value("grad_output"), index));
           },
       .combiner = Combiner::Sum});
}

// gather and scatter walk their index, which may be smaller than the tensors in the other dims.
int check_walk(const Call& call, const char* name, bool in_every_dim) {
  const TensorType& indices = call.type("index");
  const TensorType& tensor = call.type(name);
  const int dim = call.dim("dim", tensor.rank());
  if (indices.numel() == 0) return dim;
  require_indices(indices);
  if (indices.rank() != tensor.rank())
    fail<UnsupportedError>("an index of another rank than its tensor");
  for (int other = 0; other < tensor.rank(); ++other) {
    if (other != dim || in_every_dim) {
      call.require(less_equal(indices.sizes[other], tensor.sizes[other]),
                   "an index no larger than its tensor");
    }
  }
  return dim;
}

Index position_along_dim(Lowering& lowering, const Node& node, const Index& index,
                         const Expr& position) {
  const TensorType& self = node.call().type("self");
  const int dim = node.call().dim("dim", self.rank());
  return replaced(index, dim, checked(lowering, node, position, size_along(self, dim)));
}

Index walked_position(Lowering& lowering, const Node& node, const Index& index) {
  return position_along_dim(lowering, node, index,
                            lowering.read(node.call().value("index"), index));
}

// For index_select and its kin, whose index is a list of positions along one dim.
Index listed_position(Lowering& lowering, const Node& node, const Index& index) {
  const Value* list = node.call().value("index");
  const int dim = node.call().dim("dim", static_cast<int>(index.size()));
  const Index entry = list->type().rank() == 0 ? Index() : Index{index.empty() ? 0 : index[dim]};
  return position_along_dim(lowering, node, index, lowering.read(list, entry));
}

TensorType selected_type(const Call& call) {
  const TensorType& self = call.type("self");
  require_indices(call.type("index"));
  require_rank(call.type("index"), 0, 1);
  return contiguous_type(
      self.dtype, replaced(self.sizes, call.dim("dim", self.rank()), call.type("index").numel()));
}

Op scatter_along_dim(std::optional<Combiner> combiner, bool is_listed) {
  const auto infer = [=](const Call& call) -> Types {
    if (is_listed) {
      require_same_sizes(call, selected_type(call).sizes, call.type("source").sizes);
    } else {
      check_walk(call, "self", false);
      if (call.has("src")) check_walk(call, "src", true);
    }
    return {like_self(call)};
  };
  const auto lower = [=](Lowering& lowering, const Node& node) {
    const Call call = node.call();
    const DType dtype = node.result()->type().dtype;
    const Shape& sizes = call.type(is_listed ? "source" : "index").sizes;
    const auto value = [&](const Index& index) {
      if (call.has("value")) return cast(lowering.read_broadcast(call.arg("value"), {}, {}), dtype);
      const Expr element = lowering.read(call.value(is_listed ? "source" : "src"), index);
      if (!call.has("alpha") || call.arg("alpha").is_number(1)) return cast(element, dtype);
      const DType wide = compute_dtype(dtype);
      const Expr alpha = cast(lowering.read_broadcast(call.arg("alpha"), {}, {}), dtype);
      const Expr term = cast(element, wide) * cast(alpha, wide);
      // Eager rounds a term before it adds it only in a vector.
      return sizes.size() > 1 ? term : cast(term, dtype);
    };
    const auto position = [&](const Index& index) {
      return is_listed ? listed_position(lowering, node, index)
                       : walked_position(lowering, node, index);
    };
    const int dim = call.dim("dim", call.type("self").rank());
    lowering.scatter(node.result(), call.value("self"),
                     {sizes, sizes.empty() ? std::vector<int>() : std::vector{dim}, position, value,
                      combiner, combiner.has_value()});
  };
  return {.traits = {.reduction = true}, .infer = infer, .lower = lower};
}

// x[i, :, j]: the index tensors broadcast to one block of dims, which takes their place if they are
// adjacent, and otherwise comes first.
class AdvancedIndex {
 public:
  explicit AdvancedIndex(const Call& call)
      : source_(&call.type("self")), indices_(call.arg("indices").as<Arg::List>()) {
    if (std::ssize(indices_) > source_->rank()) fail("too many indices for {}", *source_);
    indices_.resize(source_->rank());
    std::vector<int> indexed;
    Shape others;
    for (int dim = 0; dim < source_->rank(); ++dim) {
      if (indices_[dim].is_none()) {
        others.push_back(source_->sizes[dim]);
        continue;
      }
      const TensorType& type = indices_[dim].as<Value*>()->type();
      require_indices(type);
      block_ = broadcast_sizes(call, block_, type.sizes);
      indexed.push_back(dim);
    }
    if (indexed.empty()) fail("there must be an index");
    start_ = indexed.back() - indexed.front() + 1 == std::ssize(indexed) ? indexed.front() : 0;
    sizes_ = joined(joined(part(others, 0, start_), block_), part(others, start_, others.size()));
  }

  [[nodiscard]] const Shape& sizes() const { return sizes_; }
  [[nodiscard]] std::vector<int> block_dims() const {
    return dim_range(start_, start_ + static_cast<int>(block_.size()));
  }

  Index position(Lowering& lowering, const Node& node, const Index& index) const {
    const size_t end = start_ + block_.size();
    const Index within_block = part(index, start_, end);
    const Index others = joined(part(index, 0, start_), part(index, end, index.size()));
    auto next = others.begin();
    Index position;
    for (int dim = 0; dim < source_->rank(); ++dim) {
      position.push_back(indices_[dim].is_none()
                             ? *next++
                             : checked(lowering, node,
                                       lowering.read_broadcast(indices_[dim], block_, within_block),
                                       source_->sizes[dim], true));
    }
    return position;
  }

 private:
  const TensorType* source_;
  Arg::List indices_;
  Shape block_;
  Shape sizes_;
  int start_ = 0;
};

Types infer_index_put(const Call& call) {
  const Shape sizes = AdvancedIndex(call).sizes();
  const Shape& values = call.type("values").sizes;
  if (values.size() > sizes.size())
    fail<UnsupportedError>("values of a higher rank than their place");
  require_same_sizes(call, sizes, broadcast_sizes(call, sizes, values));
  return {like_self(call)};
}

void lower_index_put(Lowering& lowering, const Node& node) {
  const Call call = node.call();
  const AdvancedIndex indexing(call);
  const DType dtype = node.result()->type().dtype;
  lowering.scatter(
      node.result(), call.value("self"),
      {.sizes = indexing.sizes(),
       .colliding_dims = indexing.block_dims(),
       .position = [&](const Index& index) { return indexing.position(lowering, node, index); },
       .value =
           [&](const Index& index) {
             return cast(lowering.read_broadcast(call.arg("values"), indexing.sizes(), index),
                         dtype);
           },
       .combiner = call.flag("accumulate") ? std::optional(Combiner::Sum) : std::nullopt});
}

// Reads "self" at the position that `position` gives.
Op lookup(const std::function<TensorType(const Call&)>& type,
          const std::function<Index(Lowering&, const Node&, const Index&)>& position) {
  return gathered(type, [=](Lowering& lowering, const Node& node, const Index& index) {
    return read_checked(lowering, node.call().value("self"), position(lowering, node, index));
  });
}

// For index_copy and index_add.
Value* expand_as_index_put(const Operands& x) {
  if (x.type("self").rank() == 0) return nullptr;
  Arg::List indices(x.dim("dim", x.type("self").rank()));
  indices.emplace_back(x["index"]);
  const bool adds = x.has("alpha");
  const bool scales = adds && !x.arg("alpha").is_number(1);
  return x["self"]("aten.index_put",
                   {indices, scales ? x["source"] * x.arg("alpha") : x["source"], adds});
}

std::vector<Requirement> requirements() {
  return {
      {"index_put _unsafe_index_put", one_dtype({"self", "values"})},
      {"index_add index_copy", one_dtype({"self", "source"})},
      {"scatter scatter_add", one_dtype({"self", "src"})},
      {"embedding index _unsafe_index index_put _unsafe_index_put",
       dtype_among({"indices"}, {DType::I64, DType::I32})},
      {"gather index_select index_add", dtype_among({"index"}, {DType::I64, DType::I32})},
      {"scatter scatter_add", dtype_among({"index"}, {DType::I64, DType::I32})},
      {"index_copy", dtype_among({"index"}, {DType::I64})},
      {"scatter", fit_the_result({"value"})},
      {"index_add", fit_the_result({"alpha"})},
  };
}

}  // namespace

void define_indexing(OpTable& table) {
  define(table,
         {"embedding(Tensor weight, Tensor indices, SymInt padding_idx=-1, bool "
          "scale_grad_by_freq=False, bool sparse=False)"},
         gathered(embedding_type, embedding_element));
  define(table,
         {"embedding_dense_backward(Tensor grad_output, Tensor indices, SymInt num_weights, SymInt "
          "padding_idx, "
          "bool scale_grad_by_freq)"},
         {.traits = {.reduction = true},
          .infer = infer_embedding_backward,
          .covers = [](const Call& call) { return !call.flag("scale_grad_by_freq"); },
          .lower = lower_embedding_backward});

  const auto gather_type = [](const Call& call) {
    check_walk(call, "self", false);
    return contiguous_type(call.type("self").dtype, call.type("index").sizes);
  };
  define(table, {"gather(Tensor self, int dim, Tensor index, *, bool sparse_grad=False)"},
         lookup(gather_type, walked_position));
  define(table, {"index_select(Tensor self, int dim, Tensor index)"},
         lookup(selected_type, listed_position));
  const Op advanced_lookup = lookup(
      [](const Call& call) {
        return contiguous_type(call.type("self").dtype, AdvancedIndex(call).sizes());
      },
      [](Lowering& lowering, const Node& node, const Index& index) {
        return AdvancedIndex(node.call()).position(lowering, node, index);
      });
  define(table, {"index.Tensor(Tensor self, Tensor?[] indices)"}, advanced_lookup);
  define(table, {"_unsafe_index.Tensor(Tensor self, Tensor?[] indices)"},
         expanding_into(advanced_lookup, "aten.index.Tensor"));

  define(table,
         {"scatter.src(Tensor self, int dim, Tensor index, Tensor src)",
          "scatter.value(Tensor self, int dim, Tensor index, Scalar value)"},
         scatter_along_dim(std::nullopt, false));
  define(table, {"scatter_add(Tensor self, int dim, Tensor index, Tensor src)"},
         scatter_along_dim(Combiner::Sum, false));
  for (const auto& [name, combiner] :
       {std::pair("product", Combiner::Product), {"max", Combiner::Max}, {"min", Combiner::Min}}) {
    define(
        table,
        {fmt::format("graphopt::scatter_{}(Tensor self, int dim, Tensor index, Tensor src)", name)},
        scatter_along_dim(combiner, false));
  }
  define(table, {"index_copy(Tensor self, int dim, Tensor index, Tensor source)"},
         expanding(scatter_along_dim(std::nullopt, true), expand_as_index_put));
  define(table, {"index_add(Tensor self, int dim, Tensor index, Tensor source, *, Scalar alpha=1)"},
         expanding(scatter_along_dim(Combiner::Sum, true), expand_as_index_put));
  const Op put{.traits = {.reduction = true}, .infer = infer_index_put, .lower = lower_index_put};
  define(table, {"index_put(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False)"},
         put);
  define(
      table,
      {"_unsafe_index_put(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False)"},
      expanding_into(put, "aten.index_put"));
  restrict_to_valid_calls(table, requirements());
}

}  // namespace graphopt::ops
