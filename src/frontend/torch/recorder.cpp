#include "frontend/torch/recorder.h"

#include <algorithm>

#include "format/weights.h"
#include "frontend/mutation.h"
#include "frontend/torch/composites.h"
#include "frontend/torch/effects.h"
#include "frontend/torch/synonyms.h"
#include "graphopt/passes.h"
#include "ir/writes.h"
#include "support/format.h"
#include "targets/queries.h"

namespace graphopt::readers {
namespace {

Results as_results(const std::vector<Value*>& values) { return {values.begin(), values.end()}; }

bool may_have_history(Value* value) {
  const Node* producer = value->base()->producer();
  return producer == nullptr || producer->origin.tracking != Tracking::Off;
}

bool is_detached(Value* value) {
  for (; value != value->base(); value = value->producer()->operands()[0]) {
    if (value->producer()->op().traits.detaches) return true;
  }
  return false;
}

// The mask that decides the size of the call's result, if there is one.
Value* counted_mask(const Call& call) {
  const std::string& name = call.op().name();
  if (name == "aten.nonzero.default") return call.value("self");
  if (name == "aten.masked_select.default") return call.value("mask");
  Value* mask = nullptr;
  if (name == "aten.index.Tensor") {
    call.arg("indices").for_each_value([&](Value* index) {
      if (index->type().dtype == DType::Bool || index->type().dtype == DType::U8) mask = index;
    });
  }
  return mask;
}

}  // namespace

Results Recorder::call(std::string_view op, std::vector<Arg> args, Keywords keywords) {
  const Op& found = graph_.ops().get(op);
  return call(found, found.schema.bind(std::move(args), std::move(keywords)));
}

Value* Recorder::tensor(std::string_view op, std::vector<Arg> args, Keywords keywords) {
  return call(op, std::move(args), std::move(keywords)).at(0).as<Value*>();
}

Results Recorder::call(const Op& op, std::vector<Arg> args, const Types* recorded) {
  if (is_inside_call_) return translate(op, std::move(args), recorded);
  // The model itself makes this call. Any failure in it ends the recording.
  const Call call(graph_, op, args);
  origin.tracking = is_grad_enabled ? Tracking::On : Tracking::Off;
  // Autograd's formula for this op is not its derivative.
  if (is_grad_enabled && op.family() == "aten.as_strided_scatter")
    origin.tracking = Tracking::Custom;
  refuse_unknown_effects(call);
  layouts_.check_call(call);
  const size_t first_new = graph_.value_count();
  is_inside_call_ = true;
  Results results = translate(op, args, recorded);
  is_inside_call_ = false;
  layouts_.note_call(call, results, first_new);
  return results;
}

Results Recorder::translate(const Op& op, std::vector<Arg> args, const Types* recorded) {
  const bool is_kept = is_built_in(op) && std::ranges::any_of(keep_, [&](const std::string& name) {
                         return targets::names(name, op);
                       });
  if (auto results = respell(*this, {graph_, op, args}, is_kept)) return *std::move(results);
  if (is_kept || !is_composite(op)) return add(op, std::move(args), recorded);
  const size_t guards = graph_.guards().size();
  const size_t writes = writers_.size();
  try {
    return expand_composite(*this, op, args);
  } catch (const UnsupportedError& error) {
    // The pieces so far are dead code, and libtorch can run the whole if it returns no view.
    const auto is_view = [](const Parameter& x) { return x.is_aliased && !x.is_written; };
    const auto is_number = [](const Parameter& x) { return x.type != "Tensor"; };
    const auto& results = op.schema.results;
    if (writers_.size() != writes || std::ranges::any_of(results, is_view) ||
        std::ranges::any_of(results, is_number))
      throw;
    graph_.truncate_guards(guards);
    try {
      return add(op, std::move(args), recorded);
    } catch (const UnsupportedError&) {
      error.rethrow_in(short_op_name(op));
    }
  }
}

Results Recorder::add(const Op& op, std::vector<Arg> args, const Types* recorded) {
  for (const Parameter& result : op.schema.results) {
    if (result.type != "Tensor")
      fail<UnsupportedError>("{} makes a {} from the values in a tensor", short_op_name(op),
                             result.type);
  }
  refuse_effects_lost_in_a_node({graph_, op, args});
  if (writes_arguments(op)) return add_writer(op, std::move(args), recorded);
  if (auto results = add_with_late_size({graph_, op, args}, recorded)) return *std::move(results);
  inline_numbers(op, args);
  const Call call(graph_, op, args);
  const Types types = types_of(call, recorded);
  std::optional<KnownNumber> number;
  if (types.size() == 1 && types[0] && types[0]->rank() == 0 && types[0]->device == "cpu")
    number = numbers_.result_of(call, types[0]->dtype);
  const std::optional<Arg> folded = number ? number->as_arg() : std::nullopt;
  Node* node = folded ? builder().add("aten.scalar_tensor", {*folded}, {{"dtype", types[0]->dtype}})
                      : add_recorded(graph_, op, std::move(args), types, Phase::Forward).first;
  node->origin = origin;
  if (number) numbers_.set(node->result(), *number);
  if (!op.traits.view && std::ranges::any_of(op.schema.results, &Parameter::is_aliased)) {
    for (const auto& values : {node->operands(), node->results()}) {
      for (Value* value : values) copied_views_.emplace(value->base(), &op);
    }
  }
  return as_results(node->results());
}

Types Recorder::types_of(const Call& call, const Types* recorded) {
  if (recorded != nullptr && !is_built_in(call.op())) return *recorded;
  try {
    return infer(call);
  } catch (const UnsupportedError&) {
    return recorded != nullptr ? *recorded : types_by_running(*this, call);
  }
}

// As eager has it, and as rules expect it.
void Recorder::inline_numbers(const Op& op, std::vector<Arg>& args) const {
  const auto other = op.schema.find("other");
  if (!op.traits.pointwise || other != 1 || !args[1].is<Value*>() || !args[0].is<Value*>() ||
      args[0].as<Value*>()->type().rank() == 0)
    return;
  constexpr std::array kTakeNumbers = {"aten.add", "aten.sub", "aten.mul", "aten.div"};
  const auto number = numbers_.of(args[1]);
  const std::optional<Arg> plain = number ? number->as_arg() : std::nullopt;
  if (!plain || std::ranges::count(kTakeNumbers, op.family()) == 0) return;
  std::vector<Arg> inlined = args;
  inlined[1] = *plain;
  if (infer({graph_, op, inlined}) == infer({graph_, op, args})) args = std::move(inlined);
}

Results Recorder::add_writer(const Op& op, std::vector<Arg> args, const Types* recorded) {
  const Call call(graph_, op, args);
  const std::vector<Value*> written = written_operands(call);
  const std::vector<Parameter>& declared = op.schema.results;
  Types types;
  if (!std::ranges::all_of(declared, &Parameter::is_written))
    types = recorded != nullptr ? *recorded : types_by_running(*this, call);
  types.resize(std::max(types.size(), declared.size()));
  for (size_t i = 0, next = 0; i < declared.size(); ++i) {
    if (declared[i].is_written) types[i] = written.at(next++)->type();
  }
  for (Value* value : written) {
    if (copied_views_.contains(value->base())) {
      fail<UnsupportedError>("a write through {} is not supported",
                             short_op_name(*copied_views_.at(value->base())));
    }
    numbers_.note_write(value->base(), numbers_.result_of(call, value->type().dtype));
  }
  Node* node = graph_.insert(nullptr, op, std::move(args), types, Phase::Forward);
  node->origin = origin;
  // A tensor that is written under no_grad, or through detach, keeps its old value's history.
  if ((!is_grad_enabled || std::ranges::any_of(written, is_detached)) &&
      std::ranges::any_of(written, may_have_history))
    node->origin.tracking = Tracking::Custom;
  node->has_recorded_types = true;
  writers_.insert(node);
  return as_results(results_of_writer(*node));
}

std::optional<Results> Recorder::add_with_late_size(const Call& call, const Types* recorded) {
  Builder adder = builder();
  Value* mask = counted_mask(call);
  if (mask == nullptr) {
    if (next_late_size && recorded != nullptr && has_late_sizes(call.op()))
      late_sizes_.bind(adder, call, *std::exchange(next_late_size, {}), Phase::Forward);
    return std::nullopt;
  }
  const bool broadcasts = call.has("mask") && call.type("mask").sizes != call.type("self").sizes;
  const Sym count = take_late_size(broadcasts ? Sym(INT64_MAX) : mask->type().numel());
  late_sizes_.bind(adder, call, count, Phase::Forward);
  Types types;
  if (call.op().name() == "aten.nonzero.default")
    types = {dense_type(DType::I64, {count, mask->type().rank()}, {1, 0})};
  if (const auto values = late_sizes_.without_masks(adder, call, types)) return as_results(*values);
  if (recorded == nullptr) fail<UnsupportedError>("{} has a mask of this shape", call.op().name());
  Node* node = add_recorded(graph_, call.op(), {call.args().begin(), call.args().end()}, *recorded,
                            Phase::Forward)
                   .first;
  node->origin = origin;
  return as_results(node->results());
}

Value* Recorder::add_weight(std::string label, Input::Role role, const TensorType& type,
                            std::string storage) {
  if (label.empty()) label = fmt::format("constant_{}", graph_.inputs().size());
  std::string name = label;
  std::ranges::replace_if(
      name, [](unsigned char letter) { return std::isalnum(letter) == 0; }, '_');
  if (!is_name(name)) name.insert(0, "_");
  return graph_.add_input(name, type,
                          {.label = label,
                           .role = role,
                           .weight = std::make_shared<const std::string>(std::move(storage))});
}

Value* Recorder::add_literal(const TensorType& type, std::string storage) {
  constexpr size_t kLargestInline = 4096;
  if (storage.size() > kLargestInline)
    return tensor("aten.clone", {add_weight("", Input::Role::Buffer, type, std::move(storage))});
  Value* constant = graph_.add_constant("constant", type, std::move(storage));
  numbers_.note_constant(graph_.constants().back());
  return tensor("aten.clone", {constant});
}

void Recorder::note_stored(const Value* value, const TensorType& type) {
  stored_.insert(value);
  layouts_.note_stored(value, type);
}

Value* Recorder::tensor_of(const Number& number) {
  if (const auto plain = to_arg(number)) {
    const DType dtype = plain->is<Sym>()    ? DType::I64
                        : plain->is<Real>() ? DType::F64
                                            : DType::Bool;
    return tensor("aten.scalar_tensor", {*plain}, {{"dtype", dtype}});
  }
  const auto& [kind, lhs, rhs, parts] = std::get<Condition>(number);
  constexpr std::array kOps = {"aten.eq.Scalar", "aten.ne.Scalar",   "aten.lt.Scalar",
                               "aten.le.Scalar", "aten.logical_and", "aten.logical_or"};
  const char* op = kOps.at(static_cast<size_t>(kind));
  if (parts.empty()) return tensor(op, {tensor_of(lhs), rhs});
  Value* result = tensor_of(parts[0]);
  for (const Condition& part : std::span(parts).subspan(1))
    result = tensor(op, {result, tensor_of(part)});
  return result;
}

std::optional<Number> Recorder::plain_number_in(Value* value) const {
  const std::optional<KnownNumber> known = numbers_.of(value);
  return known && known->as_arg() ? std::optional(known->number) : std::nullopt;
}

Number Recorder::number_in(Value* value) {
  if (value->type().numel() != 1) fail("{} is not a single number", value->type());
  if (const auto known = numbers_.of(value)) {
    if (known->float32_limits) {
      graph_.require(*known->float32_limits,
                     fmt::format("the model computes a size in float32 at {}", origin.source));
    }
    return known->number;
  }
  if (const auto computed = numbers_.evaluate(graph_, value)) return *computed;
  if (!next_late_size || !is_integer(value->type().dtype)) {
    fail<UnsupportedError>(
        "a number or a branch depends on the values in a tensor\n  help: torch.export can record "
        "that, with torch.cond or with an integer's item() and torch._check");
  }
  Sym symbol = *std::exchange(next_late_size, {});
  const std::vector<Arg> args = {value};
  Builder adder = builder();
  late_sizes_.bind(adder, {graph_, graph_.ops().get("aten._local_scalar_dense"), args}, symbol,
                   Phase::Forward);
  return symbol;
}

Sym Recorder::new_late_size(Interval bounds) {
  // An unusual example, so that it equals no other size by chance.
  const int64_t example =
      std::clamp<int64_t>(7 + std::ssize(late_symbols_), bounds.min, bounds.max);
  std::string name = fmt::format("u{}", late_symbols_.size());
  const auto name_of = [](const Sym& symbol) { return symbol.atom()->name; };
  while (std::ranges::count(graph_.symbols, name, name_of) > 0) name += '_';
  graph_.symbols.push_back(Sym::symbol(name, bounds, example));
  return late_symbols_.emplace_back(graph_.symbols.back());
}

Sym Recorder::take_late_size(const Sym& limit) {
  if (next_late_size) return *std::exchange(next_late_size, {});
  return new_late_size({0, limit.is_constant() ? limit.example() : Interval().max});
}

bool Recorder::depends_on_data(const Condition& condition) const {
  bool depends = false;
  condition.visit([&](const Atom& atom) {
    depends = depends || std::ranges::any_of(late_symbols_,
                                             [&](const Sym& late) { return *late.atom() == atom; });
  });
  return depends;
}

bool Recorder::assume(const Condition& condition, const std::string& reason) {
  if (const Truth truth = prove(condition); truth != Truth::Unknown) return truth == Truth::Yes;
  if (depends_on_data(condition))
    fail<UnsupportedError>("whether {} depends on the values in a tensor", condition);
  graph_.require(condition.example() ? condition : !condition, reason);
  return condition.example();
}

int Recorder::add_output(Value* value) {
  const Value* base = value->base();
  graph_.add_exit(
      {.value = value, .input = base->kind() == Value::Kind::Input ? base->index() : -1});
  return output_count_++;
}

void Recorder::add_mutation(Value* input, Value* updated) {
  numbers_.note_write(input, std::nullopt);
  graph_.add_exit({Exit::Kind::Mutation, Phase::Forward, updated, input->index()});
}

void Recorder::finish() {
  layouts_.check_writes(writers_);
  functionalize(graph_, writers_);
  eliminate_dead_code(graph_);
  if (has_weights(graph_)) graph_.weights_id = identify_weights(graph_);
  verify(graph_);
}

}  // namespace graphopt::readers
