#include "frontend/cases.h"

#include <algorithm>

#include "format/json_text.h"
#include "frontend/specialization.h"
#include "graphopt/json.h"
#include "support/format.h"

namespace graphopt {

bool have_same_ports(const Graph& a, const Graph& b) {
  const auto same_kind = [](const Value* x, const Value* y) {
    return x->type().dtype == y->type().dtype && x->type().rank() == y->type().rank();
  };
  const auto same_input = [&](const Input& x, const Input& y) {
    return x.label == y.label && x.role == y.role && same_kind(x.value, y.value) &&
           x.integer.has_value() == y.integer.has_value() &&
           (!x.weight || x.value->type() == y.value->type());
  };
  return a.has_backward == b.has_backward &&
         std::ranges::equal(a.inputs(), b.inputs(), same_input) &&
         std::ranges::equal(a.exits(Exit::Kind::Output), b.exits(Exit::Kind::Output), same_kind,
                            &Exit::value, &Exit::value);
}

void read_cases(Model& model, std::string_view text, const std::string& name) {
  if (text.find("\"cases\"") == std::string_view::npos) return;  // and so is not parsed again
  const Json root = parse_document(text);
  const Json* cases = optional_member(root, "cases");
  if (cases == nullptr) return;
  const Graph& main = *model.graph;
  if (!cases->is_array()) fail("{}: \"cases\" must be a list", name);
  for (const Json& document : *cases) {
    const std::string place = fmt::format("{}, case {}", name, model.cases.size());
    Graph& graph = *model.cases.emplace_back(parse_json(document.dump(), main.shared_ops(), place));
    if (!have_same_ports(main, graph))
      fail("{}: its inputs or its outputs differ from those of the main graph", place);
    graph.metadata = main.metadata;
    for (int i = 0; i < std::ssize(main.inputs()); ++i) {
      if (main.inputs()[i].weight) graph.set_weight(i, main.inputs()[i].weight);
    }
  }
}

void specialize_cases(Model& model, const std::vector<ShapeHint>& hints) {
  std::vector<std::unique_ptr<Graph>> fitting;
  std::exception_ptr refusal;
  const std::string weights_id = model.graph->weights_id;
  model.cases.insert(model.cases.begin(), std::move(model.graph));
  for (const std::unique_ptr<Graph>& graph : model.cases) {
    try {
      fitting.push_back(specialize(*graph, hints, graph->shared_ops()));
    } catch (const Error&) {
      if (!refusal) refusal = std::current_exception();
    }
  }
  if (fitting.empty()) std::rethrow_exception(refusal);
  model.graph = std::move(fitting.front());
  model.graph->weights_id = weights_id;
  fitting.erase(fitting.begin());
  model.cases = std::move(fitting);
}

std::string to_json(const Graph& graph, const std::vector<Graph*>& cases) {
  std::string text = to_json(graph);
  if (cases.empty()) return text;
  std::vector<std::string> documents;
  for (const Graph* other : cases) {
    const std::unique_ptr<Graph> bare = other->clone();
    bare->metadata.clear();
    bare->weights_id.clear();
    documents.push_back(to_json(*bare));
  }
  text.erase(text.rfind("\n}"));
  return fmt::format("{},\n\"cases\": [\n{}]\n}}\n", text, fmt::join(documents, ",\n"));
}

}  // namespace graphopt
