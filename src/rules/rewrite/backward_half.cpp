#include "rules/rewrite/backward_half.h"

#include <algorithm>
#include <map>
#include <set>

#include "rules/language/evaluator.h"
#include "rules/match/readings.h"
#include "rules/rewrite/editing.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

using Part = GradientFlow::Part;
using Region = GradientFlow::Region;

// Whether the rule differentiates only what it puts after the matched values, and leaves them their
// own backward.
bool only_appends(const Site& site) {
  const Rule& rule = *site.rule;
  return std::ranges::count(rule.captures, rule.backward->gradients.front().of) == 0;
}

std::vector<Part> parts_where(const GradientFlow& flow, const Value& value, const Region& region,
                              bool is_inside) {
  std::vector<Part> parts;
  std::ranges::copy_if(flow.parts(value), std::back_inserter(parts),
                       [&](const Part& part) { return region.contains(part.use) == is_inside; });
  return parts;
}

// What arrives from outside the site for one of its outputs.
std::vector<Node*> incoming_taps(const Site& site, const GradientFlow& flow, const Value& output,
                                 const Region& region) {
  if (only_appends(site))
    return flow.total(output) != nullptr ? std::vector{flow.total(output)} : std::vector<Node*>();
  std::vector<Node*> taps;
  for (const Part& part : parts_where(flow, output, region, false)) taps.push_back(part.tap);
  return taps;
}

// Whether the model computes the node under no_grad, from a tensor that needs a gradient.
bool stops_gradient(const Node& node, const GradientFlow& flow) {
  const auto has_parts = [&](const Value* value) {
    return value != nullptr && !flow.parts(*value).empty();
  };
  // A site has a detach only where its pattern asks for one, and a factory reads no elements.
  if (node.op().traits.detaches || node.op().traits.factory) return false;
  return node.result() != nullptr && is_float(node.result()->type().dtype) &&
         !flow.is_rewritten(node) && std::ranges::none_of(node.results(), has_parts) &&
         std::ranges::any_of(node.operands(), has_parts);
}

// A captured tensor and its twin get one gradient between them, which is right only if autograd
// would pass each one's back in the same way.
std::string object_to_twins(const Site& site, const GradientFlow& flow) {
  for (const auto& [slot, twin] : site.twins) {
    Value* captured = site.bindings[slot]->as<Value*>();
    if (flow.parts(*captured).empty() && flow.parts(*twin).empty()) continue;
    std::vector<Node*> steps;
    static_cast<void>(Reader(false).are_equivalent(captured, twin, steps));
    for (const Node* step : steps) {
      const auto is_known = [&](const Value* value) { return !value || flow.is_known(*value); };
      if (!stops_gradient(*step, flow) && std::ranges::all_of(step->results(), is_known)) continue;
      return fmt::format("'{}' is computed twice, and {} may give the two different gradients",
                         site.rule->variables[slot].name, describe(*step));
    }
  }
  return "";
}

class Replacer {
 public:
  Replacer(Graph& graph, Site& site, GradientFlow& flow, Retyper& retyper,
           std::vector<Node*>& garbage)
      : graph_(graph),
        site_(site),
        half_(*site.rule->backward),
        flow_(flow),
        retyper_(retyper),
        garbage_(garbage),
        region_(flow.region(site.nodes).value_or(Region())) {}

  bool run() {
    if (half_.tangents.size() != site_.outputs.size()) {
      fail("'backward' names {} gradients, but {} values are replaced", half_.tangents.size(),
           site_.outputs.size());
    }
    std::vector<Node*> all_taps;
    std::vector<std::vector<Node*>> taps;
    for (const Value* output : site_.outputs) {
      std::ranges::copy(taps.emplace_back(incoming_taps(site_, flow_, *output, region_)),
                        std::back_inserter(all_taps));
    }
    if (all_taps.empty()) return false;

    Builder builder(graph_, graph_.next(*latest(graph_, all_taps)), Phase::Backward,
                    site_.outputs[0]->producer()->origin);
    builder.set_device(site_.outputs[0]->type().device);
    std::vector<std::vector<Node*>> readers;
    for (size_t i = 0; i < taps.size(); ++i) {
      readers.push_back(taps[i].empty() ? taps[i] : users_of(*taps[i][0]->result()));
      site_.bindings[half_.tangents[i]] = sum(builder, taps[i], site_.outputs[i]);
    }
    Evaluator evaluator(site_.bindings, &builder);
    evaluator.run(half_.steps);
    std::ranges::copy(evaluator.needs(), std::back_inserter(site_.guards));

    garbage_.insert(garbage_.end(), all_taps.begin(), all_taps.end());
    if (only_appends(site_)) {
      connect_outputs(builder, taps, readers);
    } else {
      connect_inputs(builder);
    }
    make_room(builder.added());
    garbage_.insert(garbage_.end(), builder.added().begin(), builder.added().end());
    return true;
  }

 private:
  static Value* sum(Builder& builder, const std::vector<Node*>& taps, Value* output) {
    if (taps.empty())
      return builder.call("aten.zeros", {output->type().sizes}, {{"dtype", output->type().dtype}});
    Value* total = taps[0]->result();
    for (Node* tap : std::span(taps).subspan(1))
      total = builder.call("aten.add.Tensor", {total, tap->result()});
    return total;
  }

  // As autograd does, it casts the gradient to the tensor's dtype.
  Value* gradient(Builder& builder, int slot, const TensorType& type) {
    const std::string& name = site_.rule->variables[slot].name;
    const auto given = std::ranges::find(half_.gradients, slot, &BackwardHalf::Gradient::of);
    if (given == half_.gradients.end() || site_.bindings[given->value]->is_none()) {
      fail("the model needs the gradient of '{0}'\n  help: add 'gradient {0} = ...' to the rule",
           name);
    }
    const Arg& arg = *site_.bindings[given->value];
    if (!arg.is<Value*>()) fail("the gradient of '{}' must be a tensor, but is {}", name, arg);
    Value* value = arg.as<Value*>();
    const Condition fits = same(value->type().sizes, type.sizes);
    if (!fits.example()) fail("'{}' is {}, but its gradient is {}", name, type, value->type());
    site_.guards.push_back({fits, fmt::format("the gradient of '{}' to have its sizes", name)});
    return value->type().dtype == type.dtype
               ? value
               : builder.call("aten._to_copy", {value}, {{"dtype", type.dtype}});
  }

  void connect_outputs(Builder& builder, const std::vector<std::vector<Node*>>& taps,
                       const std::vector<std::vector<Node*>>& readers) {
    for (size_t i = 0; i < taps.size(); ++i) {
      if (taps[i].empty()) continue;
      Value* old = taps[i][0]->result();
      Value* value = gradient(builder, site_.rule->patterns[i]->slot, old->type());
      for (Node* reader : readers[i]) feed(*reader, old, value);
    }
  }

  // One of an input's parts becomes the new gradient, and the others go.
  void connect_inputs(Builder& builder) {
    std::map<int, std::vector<std::pair<Value*, Node*>>> taps_by_slot;
    // A tensor that several parameters capture gets all of their gradients.
    std::map<int, std::set<int>> sharers;
    std::unordered_map<const Value*, int> first_slots;
    for (const auto& [slot, input] : site_.inputs()) {
      const auto [first, is_new] = first_slots.emplace(input, slot);
      if (first->second != slot) sharers[first->second].insert(slot);
      if (!is_new) continue;
      for (const Part& part : parts_where(flow_, *input, region_, true))
        taps_by_slot[slot].emplace_back(input, part.tap);
    }
    for (const auto& [slot, taps] : taps_by_slot) {
      Node* kept = taps.back().second;
      const TensorType& type = kept->result()->type();
      Value* value = gradient(builder, slot, type);
      for (const int other : sharers[slot]) {
        if (!taps_by_slot.contains(other))
          value = builder.call("aten.add.Tensor", {value, gradient(builder, other, type)});
      }
      feed(*kept, source_of(*kept), value);
      for (const auto& [owner, tap] : std::span(taps).first(taps.size() - 1)) remove(*owner, *tap);
    }
  }

  void feed(Node& node, Value* old, Value* value) {
    redirect(node, old, value);
    retyper_.changed(*value, old->type(), cause(*value));
    fed_.push_back(&node);
    garbage_.push_back(old->producer());
  }

  void remove(const Value& input, Node& tap) {
    Value* part = tap.result();
    Node* sum = part->users().size() == 1 ? part->users()[0] : nullptr;
    garbage_.push_back(source_of(tap)->producer());
    if (sum == nullptr || sum->op().name() != "aten.add.Tensor") {
      return feed(
          tap, source_of(tap),
          Builder(tap).call("aten.zeros", {part->type().sizes}, {{"dtype", part->type().dtype}}));
    }
    Value* rest = sum->args()[sum->args()[0] == Arg(part) ? 1 : 0].as<Value*>();
    graph_.replace_uses(sum->result(), rest);
    retyper_.changed(*rest, sum->result()->type(), cause(*rest));
    flow_.drop_part(input, &tap);
    graph_.erase(*sum);
    graph_.erase(tap);
  }

  [[nodiscard]] std::shared_ptr<const Cause> cause(const Value& value) const {
    return std::make_shared<const Cause>(site_.rule->name, value.name(), &value);
  }

  // A gradient may have been used before the last of those that the new ones need was there.
  void make_room(const std::vector<Node*>& added) {
    std::vector<Node*> producers = added;
    for (const Node* node : fed_) {
      for (const Value* operand : node->operands()) producers.push_back(operand->producer());
    }
    const Node* last = latest(graph_, producers);
    if (last == nullptr) return;
    Node* after = graph_.next(*last);
    for (Node* node : dependents_up_to(graph_, fed_, *last)) {
      if (std::ranges::count(added, node) > 0) fail("its gradients would depend on themselves");
      graph_.move(*node, after);
    }
  }

  Graph& graph_;
  Site& site_;
  const BackwardHalf& half_;
  GradientFlow& flow_;
  Retyper& retyper_;
  std::vector<Node*>& garbage_;
  Region region_;
  std::vector<Node*> fed_;
};

}  // namespace

std::string object_to_backward(const Site& site, const GradientFlow& flow) {
  const auto untraceable = [](const Value& value) {
    return fmt::format(
        "the gradient of {} cannot be found in backward, so the rule's own backward cannot be used",
        value.name());
  };
  for (const Value* output : site.outputs) {
    const bool lacks_total =
        only_appends(site) && flow.total(*output) == nullptr && !flow.parts(*output).empty();
    if (!flow.is_known(*output) || lacks_total) return untraceable(*output);
  }
  if (only_appends(site)) return "";
  const std::optional<Region> region = flow.region(site.nodes);
  if (!region) return "it covers only part of what another rule made, which has one backward";

  const auto is_gone = [](const Part& part) { return part.tap->is_erased(); };
  for (const Value* output : site.outputs) {
    if (std::ranges::any_of(parts_where(flow, *output, *region, false), is_gone))
      return untraceable(*output);
  }
  const auto inputs = site.inputs();
  for (const auto& [slot, input] : inputs) {
    if (!site.bindings[slot]->is<Value*>() && !flow.parts(*input).empty())
      return untraceable(*input);
    if (region->contains(input->producer()))
      return fmt::format("{} is both captured and computed by the match", input->name());
    if (!flow.is_known(*input) ||
        std::ranges::any_of(parts_where(flow, *input, *region, true), is_gone))
      return untraceable(*input);
  }
  const bool checks_no_grad = site.rule->target == Rule::Target::Pattern &&
                              std::ranges::any_of(site.outputs, [&](const Value* output) {
                                return !flow.parts(*output).empty();
                              });
  for (const Node* node : site.nodes) {
    if (checks_no_grad && stops_gradient(*node, flow))
      return fmt::format("the model does not differentiate {}", describe(*node));
    for (const Value* result : node->results()) {
      if (result == nullptr || std::ranges::count(site.outputs, result) > 0) continue;
      if (!flow.is_known(*result)) return untraceable(*result);
      if (parts_where(flow, *result, *region, false).empty()) continue;
      return fmt::format(
          "the result of {} gets a gradient from outside the match, so it must be one of the "
          "outputs",
          describe(*node));
    }
    for (const Value* operand : node->operands()) {
      if (region->contains(operand->producer()) ||
          std::ranges::count(inputs, operand, &std::pair<int, Value*>::second) > 0)
        continue;
      if (!flow.is_known(*operand)) return untraceable(*operand);
      if (!parts_where(flow, *operand, *region, true).empty()) {
        return fmt::format("{} needs a gradient, but the rule does not capture it",
                           operand->name());
      }
    }
  }
  return object_to_twins(site, flow);
}

bool gives_every_gradient(const Site& site, const GradientFlow& flow) {
  const Region region = flow.region(site.nodes).value_or(Region());
  return std::ranges::all_of(site.inputs(), [&](const auto& input) {
    return parts_where(flow, *input.second, region, true).empty() ||
           std::ranges::count(site.rule->backward->gradients, input.first,
                              &BackwardHalf::Gradient::of) > 0;
  });
}

std::vector<const Node*> replaced_derivative(const Site& site, const GradientFlow& flow) {
  const Region region = flow.region(site.nodes).value_or(Region());
  Region seen;
  for (const auto& [slot, input] : site.inputs()) {
    for (const Part& part : parts_where(flow, *input, region, true)) seen.insert(part.tap);
  }
  std::vector<const Node*> found;
  for (const Value* output : site.outputs) {
    if (const Node* total = flow.total(*output)) found.push_back(total);
  }
  for (size_t next = 0; next < found.size(); ++next) {
    for (const Value* result : found[next]->results()) {
      if (result == nullptr) continue;
      std::ranges::copy_if(result->users(), std::back_inserter(found),
                           [&](const Node* user) { return seen.insert(user).second; });
    }
  }
  return found;
}

bool replace_backward(Graph& graph, Site& site, GradientFlow& flow, Retyper& retyper,
                      std::vector<Node*>& garbage) {
  return Replacer(graph, site, flow, retyper, garbage).run();
}

}  // namespace graphopt::rules
