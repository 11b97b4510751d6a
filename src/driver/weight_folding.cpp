#include "driver/weight_folding.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "format/json_text.h"
#include "graphopt/passes.h"
#include "ir/inlining.h"
#include "ir/subgraphs.h"
#include "support/format.h"
#include "verify/trial.h"

namespace graphopt {
namespace {

bool is_static(const Arg& arg) {
  if (arg.is<Arg::List>()) return std::ranges::all_of(arg.as<Arg::List>(), is_static);
  return !arg.is_number() || arg.to_real().is_constant();
}

// Stored weights, and the values that come from them alone and that the rest of the graph reads.
struct Family {
  std::vector<Value*> weights;
  std::vector<Value*> products;
  bool has_custom_op = false;
  bool has_new_node = false;

  // A weight that stayed beside its product would take more room, and could be edited alone.
  [[nodiscard]] bool is_worth_folding() const {
    const auto bytes = [](const std::vector<Value*>& values) {
      int64_t sum = 0;
      for (const Value* value : values) sum += value->type().bytes().example();
      return sum;
    };
    const auto can_be_stored = [](const Value* product) {
      const TensorType& type = product->type();
      return product->producer() != nullptr && is_dense(type) && type.offset == 0 &&
             type.bytes().is_constant() && type.device == "cpu";
    };
    return std::ranges::all_of(products, can_be_stored) &&
           (has_custom_op || (has_new_node && bytes(products) < bytes(weights)));
  }
};

class FamilyFinder {
 public:
  FamilyFinder(const Graph& graph, size_t first_new_value)
      : graph_(graph),
        first_new_value_(first_new_value),
        is_fixed_(graph.value_count()),
        weight_of_(graph.value_count(), -1),
        leaders_(graph.inputs().size()) {
    std::iota(leaders_.begin(), leaders_.end(), 0);
  }

  std::vector<Family> run() {
    mark_inputs();
    for (const Node* node : graph_.nodes()) follow(*node);
    for (const Node* node : graph_.nodes()) collect(*node);
    std::set<int> leaving;  // A caller would get a view of a weight, and could write to it.
    for (const Exit& exit : graph_.exits()) {
      if (weight_of_[exit.value->id()] >= 0) leaving.insert(leader(weight_of_[exit.value->id()]));
    }
    for (const Input& input : graph_.inputs()) {
      if (weight_of_[input.value->id()] >= 0)
        family_of(*input.value).weights.push_back(input.value);
    }
    std::vector<Family> found;
    for (auto& [first, family] : families_) {
      if (!leaving.contains(first) && family.is_worth_folding()) found.push_back(std::move(family));
    }
    return found;
  }

 private:
  void mark_inputs() {
    std::set<int> changing;
    for (const Exit& write : graph_.exits(Exit::Kind::Mutation)) changing.insert(write.input);
    for (const Input& input : graph_.inputs()) {
      if (input.aliases >= 0) changing.insert({input.aliases, input.value->index()});
    }
    for (const Input& input : graph_.inputs()) {
      if (!input.weight || changing.contains(input.value->index())) continue;
      is_fixed_[input.value->id()] = true;
      weight_of_[input.value->id()] = input.value->index();
    }
    for (const Constant& constant : graph_.constants()) is_fixed_[constant.value->id()] = true;
  }

  [[nodiscard]] bool is_fixed(const Node& node) const {
    return node.is_pure() && !is_control_flow(node.op()) &&
           std::ranges::all_of(node.args(), is_static) &&
           std::ranges::all_of(node.operands(), [&](const Value* x) { return is_fixed_[x->id()]; });
  }

  int leader(int weight) {
    while (leaders_[weight] != weight) weight = leaders_[weight] = leaders_[leaders_[weight]];
    return weight;
  }
  Family& family_of(const Value& value) { return families_[leader(weight_of_[value.id()])]; }

  void follow(const Node& node) {
    if (!is_fixed(node)) return;
    int weight = -1;
    for (const Value* operand : node.operands()) {
      const int own = weight_of_[operand->id()];
      if (own >= 0 && weight >= 0) leaders_[leader(own)] = leader(weight);
      if (weight < 0) weight = own;
    }
    for (const Value* result : node.results()) {
      if (result == nullptr) continue;
      is_fixed_[result->id()] = true;
      weight_of_[result->id()] = weight;
    }
  }

  void collect(const Node& node) {
    for (Value* operand : node.operands()) {
      if (weight_of_[operand->id()] < 0) continue;
      Family& family = family_of(*operand);
      if (!is_fixed(node)) {
        if (std::ranges::count(family.products, operand->base()) == 0)
          family.products.push_back(operand->base());
      } else if (!node.is_view()) {
        family.has_custom_op |= !node.op().is_torch_builtin() && !node.op().is_internal();
        family.has_new_node |= std::ranges::any_of(node.results(), [&](const Value* result) {
          return result != nullptr && std::cmp_greater_equal(result->id(), first_new_value_);
        });
      }
    }
  }

  const Graph& graph_;
  size_t first_new_value_;
  std::vector<bool> is_fixed_;  // by value
  std::vector<int> weight_of_;  // by value, one of the inputs that it comes from, or -1
  std::vector<int> leaders_;    // by input, as in union-find
  std::map<int, Family> families_;
};

// The storage of each product. Nothing if that needs an op that no process here has.
std::optional<std::vector<std::string>> compute(const Graph& graph, const Family& all,
                                                const CompileOptions& options, Report& outer) {
  Graph part(graph.shared_ops());
  part.default_dtype = graph.default_dtype;
  part.keep = graph.keep;
  Builder builder(part, Phase::Forward);
  Inliner inliner(graph, builder);
  part.truncate_guards(0);  // They are about the sizes of arguments.
  for (const Value* weight : all.weights) {
    const Input& input = graph.inputs()[weight->index()];
    inliner.bind(weight, part.add_input(weight->name(), weight->type(),
                                        {.label = input.label, .weight = input.weight}));
  }
  for (size_t i = 0; Value* product : inliner.build(all.products))
    part.add_exit({.value = builder.copy_as(product, all.products[i++]->type())});
  const auto [library, report] =
      compile(part, {.keep = options.keep, .disable = {"fold_weights"}, .target = options.target});
  outer.kernel_files = report.kernel_files;
  if (report.custom_ops.empty() && report.native_ops.empty()) return run_on_stored_weights(library);
  const auto is_registered = [&](const auto& entry) {
    return part.ops().get(entry.first).is_registered;
  };
  if (!std::ranges::all_of(report.custom_ops, is_registered)) return std::nullopt;
  return options.run_library ? options.run_library(library) : run_on_stored_weights(library);
}

void renumber_tensors(Json& description, const std::vector<int>& places) {
  if (description.is_object() && description.contains("tensor"))
    description["tensor"] = places.at(description["tensor"].get<size_t>());
  if (description.is_array()) {
    for (Json& item : description) renumber_tensors(item, places);
  } else if (description.is_object() && description.contains("items")) {
    renumber_tensors(description["items"], places);
  }
}

// What graphopt.load knows of the model refers to inputs by position.
void remove_weights(Graph& graph, const std::vector<Value*>& weights) {
  Json labels = Json::array();
  for (const Value* weight : weights) labels.push_back(graph.inputs()[weight->index()].label);
  const std::vector<int> places = graph.remove_inputs(weights);
  Json metadata = Json::parse(graph.metadata, nullptr, false);
  if (!metadata.is_object() || !metadata.contains("python")) return;
  Json& python = metadata["python"];
  renumber_tensors(python["arguments"], places);
  Json frozen = Json::array();
  for (const Json& input : python.value("frozen", Json::array())) {
    if (const int place = places.at(input.get<size_t>()); place >= 0) frozen.push_back(place);
  }
  python["frozen"] = std::move(frozen);
  python["folded"] = std::move(labels);
  graph.metadata = metadata.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

void fold_stored_weights(Graph& graph, size_t first_new_value, const CompileOptions& options,
                         Report& report) {
  eliminate_common_subexpressions(graph);
  eliminate_dead_code(graph);
  Family all;
  std::vector<std::string> labels;
  for (const Family& family : FamilyFinder(graph, first_new_value).run()) {
    all.weights.insert(all.weights.end(), family.weights.begin(), family.weights.end());
    for (size_t i = 0; Value* product : family.products) {
      all.products.push_back(product);
      labels.push_back(fmt::format("{}:{}", graph.inputs()[family.weights[0]->index()].label, i++));
    }
  }
  if (all.products.empty()) return;
  auto storages = in_context([] { return "transforming the stored weights"; },
                             [&] { return compute(graph, all, options, report); });
  if (!storages) return;
  for (size_t i = 0; Value* product : all.products) {
    const Input input = {.label = labels[i],
                         .role = Input::Role::Buffer,
                         .weight = std::make_shared<const std::string>(std::move(storages->at(i)))};
    graph.replace_uses(product, graph.add_input(product->name(), product->type(), input));
    ++i;
  }
  eliminate_dead_code(graph);
  remove_weights(graph, all.weights);
  report.folded_weights = std::ssize(all.weights);
}

}  // namespace graphopt
