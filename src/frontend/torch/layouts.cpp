#include "frontend/torch/layouts.h"

#include <algorithm>
#include <array>
#include <set>

#include "frontend/substitution.h"
#include "frontend/torch/composites.h"
#include "frontend/torch/effects.h"
#include "ir/writes.h"
#include "support/format.h"

namespace graphopt::readers {
namespace {

std::optional<Sym> example_of(const Atom& atom) { return atom.example; }

TensorType at_examples(const TensorType& type) { return substituted(type, example_of); }

std::vector<Arg> with_sizes(std::vector<Arg> args, const Sym::Substitution& sizes) {
  for (Arg& arg : args) arg = substituted(arg, sizes);
  return args;
}

std::vector<Value*> values_in(const std::vector<Arg>& args) {
  std::vector<Value*> values;
  for (const Arg& arg : args) arg.for_each_value([&](Value* value) { values.push_back(value); });
  return values;
}

// Whether it is the operand's strides that decide between a view and a copy.
bool may_view_or_copy(const Call& call, Value* result) {
  constexpr std::array kEither = {"aten.reshape", "aten.reshape_as", "aten.flatten", "aten.ravel",
                                  "aten.contiguous"};
  constexpr std::array kViews = {"aten.view", "aten.view_as", "aten.unflatten"};
  const std::string_view name = call.op().family();
  if (name == "aten.to") return call.has("memory_format");
  // A view is recorded as a copy if the graph's strides allow no view.
  if (std::ranges::count(kViews, name) > 0)
    return !call.has("dtype") && result->base() != call.value("self")->base();
  return std::ranges::count(kEither, name) > 0;
}

// Whether the result has one layout whatever its operands' are.
bool has_own_layout(const Call& call) {
  const std::string_view name = call.op().family();
  if (name == "aten.clone" || name.ends_with("_like")) {
    return call.has("memory_format") &&
           call.arg("memory_format").as<Tag>().name != "preserve_format";
  }
  return is_among(name, "aten.linear aten.mm aten.addmm aten.bmm aten.baddbmm aten.embedding") ||
         name.starts_with("aten.new_");
}

[[noreturn]] void refuse(std::string_view observer, const std::optional<TensorType>& eager,
                         const TensorType& own) {
  fail<UnsupportedError>(
      "{} depends on how a tensor lies in memory, which is {} in PyTorch and {} in graphopt\n"
      "  help: give the tensor a layout first, with clone(memory_format=torch.contiguous_format)",
      observer, eager ? to_string(*eager) : "unknown", at_examples(own));
}

}  // namespace

void Layouts::note_call(const Call& call, const std::vector<Arg>& results, size_t first_new) {
  const Step& step = steps_.emplace_back(Step{&call.op(),
                                              {call.args().begin(), call.args().end()},
                                              results,
                                              recorder_.origin.source,
                                              call.graph().node_count()});
  for (const Value* result : values_in(results)) {
    if (std::cmp_greater_equal(result->id(), first_new)) makers_.emplace(result, &step);
  }
}

const std::optional<TensorType>& Layouts::in_eager(Value* value) {
  // Without recursion, since the chain of operands is as long as the model.
  for (std::vector<Value*> pending = {value}; !pending.empty();) {
    const Value* next = pending.back();
    const auto maker = makers_.find(next);
    if (eager_.contains(next) || maker == makers_.end()) {
      eager_.emplace(next, at_examples(next->type()));
      pending.pop_back();
      continue;
    }
    const size_t count = pending.size();
    for (Value* operand : values_in(maker->second->args)) {
      if (!eager_.contains(operand)) pending.push_back(operand);
    }
    if (pending.size() == count) find_results(*maker->second);
  }
  return eager_.at(value);
}

void Layouts::note_observed(Value* value) {
  for (std::vector<Value*> pending = {value}; !pending.empty();) {
    const Value* next = pending.back();
    pending.pop_back();
    if (!observed_.insert(next).second) continue;
    inputs_matter_ = inputs_matter_ || next->kind() == Value::Kind::Input;
    const auto maker = makers_.find(next);
    if (maker != makers_.end()) {
      const Step& step = *maker->second;
      if (has_own_layout({recorder_.graph(), *step.op, step.args})) continue;
      std::ranges::copy(values_in(step.args), std::back_inserter(pending));
    } else if (next->producer() != nullptr) {
      std::ranges::copy(next->producer()->operands(), std::back_inserter(pending));
    }
  }
}

void Layouts::find_results(const Step& step) {
  const Op& op = *step.op;
  const std::vector<Value*> operands = values_in(step.args);
  const bool are_known =
      std::ranges::all_of(operands, [&](const Value* x) { return eager_.at(x).has_value(); });
  const bool are_as_recorded = std::ranges::all_of(
      operands, [&](const Value* x) { return eager_.at(x) == at_examples(x->type()); });
  // The rules of these ops are PyTorch's own, and need no trial.
  const bool is_evident = are_as_recorded && (op.traits.view || op.traits.pointwise);
  std::vector<RealResult> found;
  if (are_known && !is_evident && !has_late_sizes(op)) {
    found = run_on_made_up_data(recorder_, op, with_sizes(step.args, example_of),
                                [&](const Value* operand) { return eager_.at(operand).value(); });
  }
  // Of an op that cannot be tried, a definition or a user's declaration is believed.
  const bool is_believed = are_as_recorded && (is_built_in(op) || !op.is_torch_builtin());
  for (size_t i = 0; i < step.results.size(); ++i) {
    if (!step.results[i].is<Value*>()) continue;
    const Value* result = step.results[i].as<Value*>();
    std::optional<TensorType> type = at_examples(result->type());
    if (i < found.size() && found[i].type && found[i].type->sizes == type->sizes) {
      type->strides = found[i].type->strides;
      type->offset = found[i].type->offset;
    } else if (!is_believed) {
      type.reset();
    }
    eager_.emplace(result, std::move(type));
  }
}

void Layouts::require_strides(Value* value, std::string_view observer) {
  note_observed(value);
  const std::optional<TensorType>& eager = in_eager(value);
  if (!eager || !same_strides(eager->sizes, eager->strides, at_examples(value->type()).strides))
    refuse(observer, eager, value->type());
}

void Layouts::require_offset(Value* value, std::string_view observer) {
  note_observed(value);
  const std::optional<TensorType>& eager = in_eager(value);
  if (!eager || eager->offset != value->type().offset.example())
    refuse(observer, eager, value->type());
}

bool Layouts::is_contiguous(Value* value, const DimOrder& order) {
  require_strides(value, "is_contiguous()");
  const auto holds = [&](const TensorType& type) {
    return type.numel() == 0 || is_dense(type, order);
  };
  const bool answer = holds(at_examples(value->type()));
  exclude_ones(
      value->type(),
      [&](const Sym::Substitution& sizes) {
        return holds(substituted(value->type(), sizes)) != answer;
      },
      fmt::format("the model asks whether a tensor is contiguous at {}", recorder_.origin.source));
  return answer;
}

void Layouts::check_call(const Call& call) {
  if (!addresses_storage(call.op())) return;
  Value* self = call.value("self");
  const std::string observer = short_op_name(call.op());
  require_strides(self, observer);
  require_strides(self->base(), observer);
  if (call.has("storage_offset")) require_offset(self, observer);
}

void Layouts::check_writes(const std::unordered_set<const Node*>& writers) {
  if (writers.empty()) return;
  Graph& graph = recorder_.graph();
  // By base, as places in the order of nodes.
  std::unordered_map<const Value*, size_t> last_use;
  std::unordered_map<const Value*, std::vector<size_t>> writes;
  const std::vector<Node*> nodes = graph.nodes();
  for (size_t place = 0; place < nodes.size(); ++place) {
    const Node* node = nodes[place];
    if (node->is_view()) continue;
    for (Value* operand : node->operands()) last_use[operand->base()] = place;
    if (!writers.contains(node)) continue;
    for (Value* written : written_operands(node->call())) writes[written->base()].push_back(place);
  }
  for (const Exit& exit : graph.exits()) last_use[exit.value->base()] = SIZE_MAX;

  for (const Step& step : steps_) {
    if (step.results.size() != 1 || !step.results[0].is<Value*>()) continue;
    const Call call(graph, *step.op, step.args);
    if (!may_view_or_copy(call, step.results[0].as<Value*>())) continue;
    const auto could_see = [&](Value* reader, Value* written) {
      const std::vector<size_t>& places = writes[written];
      const auto first = std::ranges::lower_bound(places, step.nodes_before_next);
      return first != places.end() &&
             (recorder_.outlasts_call(reader) || last_use[reader] > *first);
    };
    Value* source = call.value("self")->base();
    Value* result = step.results[0].as<Value*>()->base();
    if (!could_see(source, result) && !could_see(result, source)) continue;
    in_context([&] { return step.source.empty() ? "the model" : step.source; },
               [&] { check_sharing(step); });
  }
}

void Layouts::check_sharing(const Step& step) {
  Value* source = step.args[0].as<Value*>();
  note_observed(source);
  const bool is_view = step.results[0].as<Value*>()->base() == source->base();
  const auto views_in_eager = [&](const TensorType& type, const Sym::Substitution& sizes) {
    const std::vector<RealResult> found = run_on_made_up_data(
        recorder_, *step.op, with_sizes(step.args, sizes),
        [&](const Value* x) { return x == source ? type : substituted(x->type(), sizes); });
    return found.empty() ? std::nullopt : std::optional(found[0].views_first_operand);
  };
  const std::optional<TensorType> eager = in_eager(source);
  if (!eager || views_in_eager(*eager, example_of) != is_view)
    refuse(fmt::format("a write through {}", step.op->family()), eager, source->type());
  exclude_ones(
      source->type(),
      [&](const Sym::Substitution& sizes) {
        return views_in_eager(substituted(source->type(), sizes), sizes) == !is_view;
      },
      fmt::format("the model writes through {} at {}, which copies only for some sizes",
                  step.op->family(), step.source));
}

// A dim of size 1 may have any stride, so an answer about strides can change where a size is 1.
// Each set of symbols for which it does gets a guard.
void Layouts::exclude_ones(const TensorType& type,
                           const std::function<bool(const Sym::Substitution&)>& differs,
                           const std::string& reason) {
  constexpr size_t kMostSymbols = 8;  // Every subset is tried.
  Graph& graph = recorder_.graph();
  std::vector<Sym> symbols;
  for (const Sym& symbol : graph.symbols) {
    const auto has_it = [&](const Sym& size) { return size.contains(*symbol.atom()); };
    if (symbol.bounds().min <= 1 && std::ranges::any_of(type.sizes, has_it))
      symbols.push_back(symbol);
  }
  if (symbols.size() > kMostSymbols)
    fail<UnsupportedError>("{}\n  help: fix more of its sizes with --shape", reason);
  for (unsigned subset = 1; subset < 1U << symbols.size(); ++subset) {
    std::set<std::string> ones;
    Condition are_ones;
    for (size_t i = 0; i < symbols.size(); ++i) {
      if ((subset >> i & 1U) == 0) continue;
      ones.insert(symbols[i].atom()->name);
      are_ones = are_ones && equal(symbols[i], 1);
    }
    const auto sizes = [&](const Atom& atom) -> std::optional<Sym> {
      return ones.contains(atom.name) ? 1 : atom.example;
    };
    if (differs(sizes)) graph.require(!are_ones, reason);
  }
}

}  // namespace graphopt::readers
