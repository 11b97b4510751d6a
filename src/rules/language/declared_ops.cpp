#include "rules/language/declared_ops.h"

#include <algorithm>

#include "autodiff/derivative.h"
#include "ir/expression_parser.h"
#include "ir/writes.h"
#include "ops/torch_ops.h"
#include "rules/language/evaluator.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

Shape to_shape(const Arg& list) {
  Shape sizes;
  for (const Arg& size : list.as<Arg::List>()) sizes.push_back(size.as<Sym>());
  return sizes;
}

DType first_dtype(const Call& call) {
  std::optional<DType> dtype;
  for (const Arg& arg : call.args()) {
    arg.for_each_value([&](const Value* value) { dtype = dtype.value_or(value->type().dtype); });
  }
  if (!dtype) fail("it has no tensor to take a dtype from, so its result must name one");
  return *dtype;
}

// The types, or why the case does not fit.
std::variant<Types, std::string> apply(const ShapeCase& shapes, const Call& call) {
  Bindings bindings(call.args().begin(), call.args().end());
  bindings.resize(shapes.variables.size());
  Evaluator evaluator(bindings);
  if (auto misfit = fit_operands(shapes, bindings, evaluator)) return *std::move(misfit);
  Types types;
  for (const auto& [dtype, sizes, strides] : shapes.results) {
    TensorType type =
        contiguous_type(dtype ? evaluator.evaluate(*dtype).as<DType>() : first_dtype(call),
                        to_shape(evaluator.evaluate(*sizes)));
    if (strides) type.strides = to_shape(evaluator.evaluate(*strides));
    check_type(type);
    if (!is_dense(type)) fail("{}: {} has gaps or overlaps", sizes->location, type);
    types.emplace_back(std::move(type));
  }
  for (const auto& [condition, what] : evaluator.needs()) {
    if (!condition.example()) return "it needs " + what;
  }
  for (const auto& [condition, what] : evaluator.needs()) call.require(condition, what);
  return types;
}

struct ShapeFunction {
  std::vector<ShapeCase> cases;

  // The types from the first case that fits, or why none does.
  [[nodiscard]] std::variant<Types, std::string> try_cases(const Call& call) const {
    std::vector<std::string> refusals;
    for (const ShapeCase& shapes : cases) {
      auto outcome = apply(shapes, call);
      if (std::holds_alternative<Types>(outcome)) return outcome;
      refusals.push_back(std::get<std::string>(outcome));
    }
    return fmt::format("{} does not take these arguments: {}", short_op_name(call.op()),
                       fmt::join(refusals, "; "));
  }

  Types operator()(const Call& call) const {
    auto outcome = try_cases(call);
    if (const auto* refusal = std::get_if<std::string>(&outcome)) fail("{}", *refusal);
    return std::get<Types>(std::move(outcome));
  }
};

void bind_results(const OpBackward& backward, Builder& builder, const Derivation& derivation,
                  Bindings& bindings) {
  const std::vector<int>& tangents = backward.half.tangents;
  for (size_t i = 0; Value* result : derivation.node.results()) {
    Value* tangent = derivation.tangents[i];
    if (i < backward.results.size()) bindings[backward.results[i]] = result;
    if (i >= tangents.size() && tangent != nullptr)
      fail("result {} gets a gradient, which the op's 'backward' does not name", i + 1);
    if (i < tangents.size()) {
      const bool is_zero = tangent == nullptr && result != nullptr;
      bindings[tangents[i]] = is_zero ? autodiff::zeros_of(builder, result->type()) : tangent;
    }
    ++i;
  }
}

std::vector<Value*> derive_by_lines(const OpBackward& backward, Builder& builder,
                                    const Derivation& derivation) {
  const std::vector<Arg>& args = derivation.node.args();
  Bindings bindings(args.begin(), args.end());
  bindings.resize(backward.variables.size());
  bind_results(backward, builder, derivation, bindings);
  Evaluator evaluator(bindings, &builder);
  evaluator.run(backward.half.steps);
  for (const auto& [condition, what] : evaluator.needs())
    derivation.node.call().require(condition, what);

  std::vector<Value*> gradients;
  const std::vector<BackwardHalf::Gradient>& lines = backward.half.gradients;
  for (int slot = 0; slot < std::ssize(args); ++slot) {
    const auto line = std::ranges::find(lines, slot, &BackwardHalf::Gradient::of);
    const Arg given = line != lines.end() ? *bindings[line->value] : Arg();
    const Arg::List items = given.is<Arg::List>() ? given.as<Arg::List>() : Arg::List{given};
    size_t next = 0;
    args[slot].for_each_value([&](const Value* /*operand*/) {
      if (line == lines.end() && derivation.is_wanted[gradients.size()]) {
        fail("the model needs the gradient of '{0}'\n  help: add 'gradient {0} = ...' to the op",
             backward.variables[slot].name);
      }
      const Arg item = next < items.size() ? items[next++] : Arg();
      gradients.push_back(item.is_none() ? nullptr : item.as<Value*>());
    });
  }
  return gradients;
}

bool same_parameters(const std::vector<Parameter>& a, const std::vector<Parameter>& b) {
  return std::ranges::equal(a, b, [](const Parameter& x, const Parameter& y) {
    return (x.type == "Tensor") == (y.type == "Tensor") && x.is_list == y.is_list;
  });
}

}  // namespace

std::optional<std::string> fit_operands(const ShapeCase& shapes, Bindings& bindings,
                                        Evaluator& evaluator) {
  const std::vector<Expectation> expectations =
      expected_types(shapes.operands, shapes.variables, bindings);
  for (const Expectation& expected : expectations) {
    if (!capture(*expected.pattern, expected.found, shapes.variables, bindings)) {
      return fmt::format("{} is {}, which does not fit {}", expected.what, expected.found,
                         without_folders(expected.pattern->location));
    }
  }
  for (const Expectation& expected : expectations) {
    const Arg wanted = evaluator.evaluate(*expected.pattern);
    const Condition fits = same(wanted, expected.found);
    if (!fits.example())
      return fmt::format("{} is {}, but must be {}", expected.what, expected.found, wanted);
    evaluator.need(fits, fmt::format("{} to be {}", expected.what, wanted));
  }
  for (const ExprRef& condition : shapes.conditions) {
    const Condition holds = evaluator.test(*condition);
    if (!holds.example()) return evaluator.describe_failure(*condition);
    evaluator.need(holds, fmt::format("{} ({})", holds, without_folders(condition->location)));
  }
  return std::nullopt;
}

Op declare_op(const OpTable& ops, Schema schema) {
  if (std::ranges::count(schema.name, '.') != 2)
    fail("an op needs a namespace, as in mylib::{}", schema.name);
  for (const Parameter& result : schema.results) {
    if (result.type != "Tensor") fail<UnsupportedError>("an op's results must be tensors");
  }
  if (const Op* known = ops.find(schema.name)) {
    if (!ops.own().contains(schema.name))
      fail("{} is built in, and cannot be declared", schema.name);
    if (!same_parameters(known->schema.parameters, schema.parameters) ||
        !same_parameters(known->schema.results, schema.results)) {
      fail("the op is declared already, as {}", known->schema.text);
    }
    return *known;
  }
  const std::string name = schema.name;
  return ops::resolve_in_torch(name, std::move(schema)).value();
}

Derivative to_derivative(OpBackward backward) {
  return [backward = std::move(backward)](Builder& builder, const Derivation& derivation) {
    return derive_by_lines(backward, builder, derivation);
  };
}

void pair_with_writer(Op& op, const Op& writer) {
  if (writes_arguments(op) || !writes_arguments(writer) ||
      !same_parameters(op.schema.parameters, writer.schema.parameters)) {
    fail("{} must take the same arguments as {}, and be the only one to write to any",
         writer.schema.text, short_op_name(op));
  }
  op.infer = [&writer](const Call& call) { return infer({call.graph(), writer, call.args()}); };
  op.decompose = [&writer](Builder& builder, const Call& call) {
    return builder.add(writer, {call.args().begin(), call.args().end()})->results();
  };
}

bool has_shape_cases(const Op& op) { return op.infer.target<ShapeFunction>() != nullptr; }

std::string refusal_by_shape_cases(const Call& call) {
  if (!has_shape_cases(call.op())) return "";
  const auto outcome = call.op().infer.target<ShapeFunction>()->try_cases(call);
  const auto* refusal = std::get_if<std::string>(&outcome);
  return refusal != nullptr ? *refusal : "";
}

void add_shape_cases(Op& op, std::vector<ShapeCase> cases) {
  if (const auto* earlier = op.infer.target<ShapeFunction>()) {
    cases.insert(cases.begin(), earlier->cases.begin(), earlier->cases.end());
  }
  op.infer = ShapeFunction{std::move(cases)};
}

}  // namespace graphopt::rules
