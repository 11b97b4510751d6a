#include "ir/inlining.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "support/format.h"

namespace graphopt {

TensorType substituted(TensorType type, const Sym::Substitution& values) {
  for (Shape* list : {&type.sizes, &type.strides}) {
    for (Sym& value : *list) value = value.substitute(values);
  }
  type.offset = type.offset.substitute(values);
  return type;
}

Arg substituted(const Arg& arg, const Sym::Substitution& values) {
  if (arg.is<Sym>()) return arg.as<Sym>().substitute(values);
  if (arg.is<Real>()) return arg.as<Real>().substitute(values);
  if (!arg.is<Arg::List>()) return arg;
  Arg::List elements;
  for (const Arg& element : arg.as<Arg::List>()) elements.push_back(substituted(element, values));
  return elements;
}

std::vector<Value*> add_traced(Builder& builder, const Op& op, std::vector<Arg> args,
                               const Types& recorded) {
  if (op.traits.reshape && op.schema.find("size")) {
    Value* source = args[0].as<Value*>();
    const TensorType& type = source->type();
    if (!view_strides(type, recorded.at(0).value().sizes))
      args[0] = builder.copy_as(source, contiguous_type(type.dtype, type.sizes));
  }
  try {
    if (op.lower || op.decompose) return builder.add(op, args)->results();
  } catch (const UnsupportedError&) {  // NOLINT(bugprone-empty-catch): libtorch will run it.
  }
  return builder.add_typed(op, std::move(args), recorded)->results();
}

Inliner::Inliner(const Graph& source, Builder& builder, Sym::Substitution sizes)
    : source_(source), builder_(builder), sizes_(std::move(sizes)) {
  if (!sizes_) sizes_ = [](const Atom& /*atom*/) { return std::nullopt; };
  for (const auto& [condition, reason] : source.guards())
    builder.graph().require(condition.substitute(sizes_), reason);
}

std::vector<Value*> Inliner::build(std::vector<Value*> values) {
  std::unordered_set<const Node*> needed;
  const auto need = [&](const Value* value) {
    if (value != nullptr && !copies_.contains(value)) needed.insert(value->producer());
  };
  std::ranges::for_each(values, need);
  const std::vector<Node*> nodes = source_.nodes();
  for (const Node* node : std::views::reverse(nodes)) {
    if (needed.contains(node)) std::ranges::for_each(node->operands(), need);
  }
  for (const Node* node : nodes) {
    if (needed.contains(node)) copy(*node);
  }
  for (Value*& value : values) value = value != nullptr ? copy_of(value) : nullptr;
  return values;
}

Value* Inliner::copy_of(Value* value) {
  Value*& copy = copies_[value];
  if (copy == nullptr) {
    invariant(value->kind() == Value::Kind::Constant, "that each input of the source is bound");
    copy = builder_.graph().add_constant(value->name(), value->type(),
                                         *source_.constants()[value->index()].bytes);
  }
  return copy;
}

void Inliner::copy(const Node& node) {
  std::vector<Arg> args;
  for (const Arg& arg : node.args())
    args.push_back(substituted(arg, sizes_).map_values([&](Value* old) { return copy_of(old); }));
  Types types = node.result_types();
  for (std::optional<TensorType>& type : types) {
    if (type) type = substituted(*type, sizes_);
  }
  const std::vector<Value*> results = add_traced(builder_, node.op(), std::move(args), types);
  for (const Value* result : node.results()) {
    if (result != nullptr) copies_.try_emplace(result, results.at(result->index()));
  }
}

}  // namespace graphopt
