#include "rules/language/calls.h"

#include <algorithm>

#include "ops/shapes.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

using ops::joined;
using ops::part;

Arg results_of(const Node& node) {
  const std::vector<Parameter>& results = node.op().schema.results;
  if (results.size() == 1 && !results[0].is_list) return node.result();
  return node.results();
}

Arg build_matmul(Builder& builder, const Call& call) {
  Value* left = call.value("self");
  Value* right = call.value("other");
  const Shape a = left->type().sizes;
  const Shape b = right->type().sizes;
  if (a.empty() || b.size() < 2 || (a.size() < 2 && b.size() > 2)) {
    fail("{} and {} are not multiplied as matrices\n  help: use mv or dot", left->type(),
         right->type());
  }
  if (a.size() == 2 && b.size() == 2) return builder.call("aten.mm", {left, right});
  if (b.size() == 2) {
    const Shape rows = part(a, 0, a.size() - 1);
    Value* flat =
        builder.call("aten.mm", {builder.reshape(left, {product(rows), a.back()}), right});
    return builder.reshape(flat, joined(rows, {b.back()}));
  }
  const Shape batch =
      ops::broadcast_sizes(call, part(a, 0, a.size() - 2), part(b, 0, b.size() - 2));
  const auto stacked = [&](Value* value, const Shape& sizes) {
    const Shape matrix = part(sizes, sizes.size() - 2, sizes.size());
    return builder.reshape(builder.call("aten.expand", {value, joined(batch, matrix)}),
                           joined({product(batch)}, matrix));
  };
  Value* flat = builder.call("aten.bmm", {stacked(left, a), stacked(right, b)});
  return builder.reshape(flat, joined(batch, {a[a.size() - 2], b.back()}));
}

Arg build_reshape(Builder& builder, const Call& call) {
  Shape sizes = call.syms("size");
  if (const auto free = std::ranges::find(sizes, -1); free != sizes.end()) {
    *free = 1;
    *free = floordiv(call.type("self").numel(), product(sizes));
  }
  return builder.reshape(call.value("self"), sizes);
}

Arg build_flatten(Builder& builder, const Call& call) {
  const std::optional<Shape> sizes =
      flattened(call.type("self").sizes, call.integer("start_dim"), call.integer("end_dim"));
  if (!sizes) fail("{} does not have those dims", call.type("self"));
  return builder.reshape(call.value("self"), *sizes);
}

Arg build_unchanged(Builder& /*builder*/, const Call& call) { return call.arg("self"); }

Arg build_to(Builder& builder, const Call& call) {
  if (call.type("self").dtype == call.arg("dtype").as<DType>()) return call.arg("self");
  return builder.call("aten._to_copy", {call.arg("self")}, {{"dtype", call.arg("dtype")}});
}

Arg build_contiguous(Builder& builder, const Call& call) {
  const TensorType& type = call.type("self");
  if (is_dense(type, row_major(type.rank()))) return call.arg("self");
  return builder.call("aten.clone", {call.arg("self")},
                      {{"memory_format", Tag{Tag::Kind::MemoryFormat, "contiguous_format"}}});
}

Arg build_chunk(Builder& builder, const Call& call) {
  const TensorType& type = call.type("self");
  ops::require_rank(type, 1, type.rank());
  const Sym length = ceildiv(type.sizes[call.dim("dim", type.rank())], call.sym("chunks"));
  return results_of(*builder.add("aten.split.Tensor", {call.arg("self"), length, call.arg("dim")}));
}

Arg build_split(Builder& builder, const Call& call) {
  const char* op =
      call.arg("split_size").is<Arg::List>() ? "aten.split_with_sizes" : "aten.split.Tensor";
  return results_of(*builder.add(op, {call.args().begin(), call.args().end()}));
}

// What model code calls, but a graph spells with other ops that depend on the types.
struct Composite {
  Op op;
  Arg (*build)(Builder&, const Call&);
};

// Naming an overload asks for the op itself.
const Composite* find_composite(const Expr& call) {
  if (call.name == "aten.matmul" && !call.overload.empty()) return nullptr;
  static const std::vector<Composite> composites = {
      {{Schema::parse("aten::matmul(Tensor self, Tensor other) -> Tensor")}, build_matmul},
      {{Schema::parse("aten::reshape(Tensor self, SymInt[] size) -> Tensor")}, build_reshape},
      {{Schema::parse("aten::flatten(Tensor self, int start_dim=0, int end_dim=-1) -> Tensor")},
       build_flatten},
      // For the prelude. In a pattern, `sizes` captures or checks the list of the last size.
      {{Schema::parse("aten::with_last_size(Tensor self, Any sizes) -> Tensor")}, build_unchanged},
      {{Schema::parse("aten::to(Tensor self, ScalarType dtype) -> Tensor")}, build_to},
      {{Schema::parse("aten::contiguous(Tensor self) -> Tensor")}, build_contiguous},
      {{Schema::parse("aten::chunk(Tensor self, int chunks, int dim=0) -> Tensor[]")}, build_chunk},
      {{Schema::parse("aten::split(Tensor self, Any split_size, int dim=0) -> Tensor[]")},
       build_split},
  };
  const auto found =
      std::ranges::find(composites, call.name, [](const Composite& c) { return c.op.family(); });
  return found == composites.end() ? nullptr : &*found;
}

std::vector<const Op*> overloads(const Expr& call, OpTable& ops) {
  if (const Composite* composite = find_composite(call)) return {&composite->op};
  if (!call.overload.empty()) return {&ops.get(call.name + "." + call.overload)};
  std::vector<const Op*> known = ops.overloads(call.name);
  if (known.empty()) known.push_back(&ops.get(call.name));
  return known;
}

std::string list_schemas(const std::vector<const Op*>& ops) {
  std::string text;
  for (const Op* op : ops) text += "\n  note: " + op->schema.text;
  return text;
}

// PyTorch lets a number stand for a tensor, but an overload that takes numbers is the better one.
size_t numbers_as_tensors(const Schema& schema, const Arg::List& args) {
  size_t count = 0;
  for (size_t i = 0; i < args.size(); ++i) {
    count += static_cast<size_t>(schema.parameters[i].type == "Tensor" && args[i].is_number());
  }
  return count;
}

}  // namespace

std::optional<Shape> flattened(const Shape& sizes, int64_t first, int64_t last) {
  if (sizes.empty()) return Shape{1};
  first += first < 0 ? std::ssize(sizes) : 0;
  last += last < 0 ? std::ssize(sizes) : 0;
  if (first < 0 || first > last || last >= std::ssize(sizes)) return std::nullopt;
  return joined(joined(part(sizes, 0, first), {product(part(sizes, first, last + 1))}),
                part(sizes, last + 1, sizes.size()));
}

bool fits(const Expr& call, const Schema& schema) {
  size_t placed = 0;
  for (size_t i = 0; i < schema.parameters.size(); ++i) {
    const Parameter& parameter = schema.parameters[i];
    if (parameter.is_keyword_only && i < call.positional_count()) return false;
    if (call.argument(i, parameter.name) != nullptr) {
      ++placed;
    } else if (!parameter.default_value) {
      return false;
    }
  }
  return placed == call.operands.size();
}

void check_calls(const Rule& rule, OpTable& ops) {
  const auto check = [&](const Expr& expr) {
    // Looking up each op that a function of the prelude might build would load libtorch.
    if (expr.kind != Expr::Kind::Call || !expr.is_tensor || expr.is_in_prelude) return;
    in_context([&] { return expr.location; },
               [&] {
                 const std::vector<const Op*> candidates = overloads(expr, ops);
                 if (std::ranges::none_of(candidates,
                                          [&](const Op* op) { return fits(expr, op->schema); })) {
                   fail("the arguments do not fit {}{}", expr.name, list_schemas(candidates));
                 }
               });
  };
  if (rule.target == Rule::Target::Pattern) {
    for (const ExprRef& pattern : rule.patterns) pattern->visit(check);
  }
  for (const ExprRef& replacement : rule.replacements) replacement->visit(check);
  for (const auto* steps :
       {&rule.steps, &rule.unpacking, rule.backward ? &rule.backward->steps : nullptr}) {
    if (steps == nullptr) continue;
    for (const Assignment& step : *steps) step.value->visit(check);
  }
}

Arg build_call(Builder& builder, const Expr& call, Arg::List positional, const Keywords& keywords,
               const std::function<void(const Call&)>& before_adding) {
  Graph& graph = builder.graph();
  if (const Composite* composite = find_composite(call)) {
    const Arg::List args = composite->op.schema.bind(std::move(positional), keywords);
    return composite->build(builder, {graph, composite->op, args});
  }
  // Python's operators with the number on the left.
  if (positional.size() == 2 && keywords.empty() && positional[0].is_number() &&
      positional[1].is<Value*>()) {
    if (call.name == "aten.add" || call.name == "aten.mul") std::swap(positional[0], positional[1]);
    if (call.name == "aten.sub")
      return builder.call("aten.rsub.Scalar", {positional[1], positional[0]});
    if (call.name == "aten.div") {
      return builder.call("aten.mul.Tensor",
                          {builder.call("aten.reciprocal", {positional[1]}), positional[0]});
    }
  }
  const std::vector<const Op*> candidates = overloads(call, graph.ops());
  const Op* best = nullptr;
  Arg::List best_args;
  std::string refusal;
  for (const Op* op : candidates) {
    if (!fits(call, op->schema)) continue;
    try {
      Arg::List args = op->schema.bind(positional, keywords);
      if (best != nullptr &&
          numbers_as_tensors(best->schema, best_args) <= numbers_as_tensors(op->schema, args))
        continue;
      best = op;
      best_args = std::move(args);
    } catch (const InputError& error) {
      refusal = error.what();
    }
  }
  if (best == nullptr)
    fail("the arguments do not fit {}: {}{}", call.name, refusal, list_schemas(candidates));
  if (before_adding) before_adding({graph, *best, best_args});
  return results_of(*builder.add(*best, std::move(best_args)));
}

}  // namespace graphopt::rules
