// Gathers what page/page.js shows as JSON, and puts that into page/page.html.
#include "report/page.h"

#include <cmath>
#include <set>

#include "embedded_page.h"
#include "format/json_args.h"
#include "ir/lexer.h"
#include "ir/node_text.h"
#include "ir/value_names.h"
#include "report/scopes.h"
#include "support/format.h"

namespace graphopt::report {
namespace {

Json pixels(const Point& point) { return {std::lround(point.x), std::lround(point.y)}; }

class PageData {
 public:
  explicit PageData(const Graph& graph) : graph_(graph), names_(unique_value_names(graph)) {
    for (const Node* node : graph.nodes()) numbers_.emplace(node, numbers_.size());
  }

  [[nodiscard]] Json nodes() const {
    Json list = Json::array();
    for (const Node* node : graph_.nodes()) {
      Json results = Json::array();
      for (const Value* result : node->results()) {
        if (result != nullptr) results.push_back(value(*result));
      }
      Json operands = Json::array();
      for (const Value* operand : node->operands()) operands.push_back(value(*operand));
      const int module = node->origin.module;
      list.push_back(
          {{"op", short_op_name(node->op())},
           {"call", call_text(*node, [&](const Value& x) { return "%" + names_[x.id()]; })},
           {"kind", kind_of(*node)},
           {"phase", to_string(node->phase)},
           {"results", std::move(results)},
           {"operands", std::move(operands)},
           {"module", module >= 0 ? graph_.modules[module].path : ""},
           {"source", node->origin.source}});
    }
    return list;
  }

  [[nodiscard]] Json saved() const {
    Json list = Json::array();
    for (const Value* tensor : graph_.saved()) {
      if (tensor->producer() == nullptr) continue;
      Json& entry = list.emplace_back(value(*tensor));
      entry["bytes"] = tensor->type().bytes().example();
      std::vector<const Node*> readers(tensor->users().begin(), tensor->users().end());
      std::erase_if(readers, [](const Node* user) { return user->phase == Phase::Forward; });
      entry["readers"] = numbers(readers);
    }
    return list;
  }

  [[nodiscard]] Json scopes(const std::vector<Scope>& all) const {
    Json list = Json::array();
    for (const Scope& scope : all) {
      Json boxes = Json::array();
      for (const Box& box : scope.boxes) {
        boxes.push_back({{"title", box.title},
                         {"note", box.note},
                         {"at", pixels(box.centre)},
                         {"size", pixels(box.size)}});
        boxes.back()[box.node != nullptr ? "node" : "scope"] =
            box.node != nullptr ? numbers_.at(box.node) : box.scope;
      }
      Json arrows = Json::array();
      for (const Arrow& arrow : scope.arrows) {
        Json& curve = arrows.emplace_back(Json{{"from", arrow.from}, {"to", arrow.to}})["curve"] =
            Json::array();
        for (const Point& point : arrow.curve) curve.push_back(pixels(point));
      }
      list.push_back({{"size", pixels(scope.size)},
                      {"boxes", std::move(boxes)},
                      {"arrows", std::move(arrows)}});
    }
    return list;
  }

  [[nodiscard]] Json steps(const Details& details) const {
    Json list = Json::array();
    for (const StepView& step : details.steps) {
      list.push_back({{"name", step.name},
                      {"phase", to_string(step.phase)},
                      {"nodes", numbers(step.nodes)},
                      {"source", step.source},
                      {"live", step.live_bytes},
                      {"moved", step.moved_bytes},
                      {"flops", step.flops}});
    }
    return list;
  }

 private:
  static const char* kind_of(const Node& node) {
    if (node.is_opaque) return "opaque";
    if (node.is_view()) return "view";
    if (node.is_pointwise()) return "pointwise";
    return node.op().traits.reduction ? "reduction" : "routine";
  }

  [[nodiscard]] Json value(const Value& tensor) const {
    const bool is_input = tensor.kind() == Value::Kind::Input;
    Json entry = {{"name", is_input ? graph_.inputs()[tensor.index()].label : tensor.name()},
                  {"type", to_string(tensor.type())}};
    if (!is_input && is_name(tensor.name())) entry["name"] = names_[tensor.id()];
    if (tensor.producer() != nullptr) entry["node"] = numbers_.at(tensor.producer());
    return entry;
  }

  [[nodiscard]] Json numbers(const std::vector<const Node*>& nodes) const {
    std::set<int> sorted;
    for (const Node* node : nodes) sorted.insert(numbers_.at(node));
    return sorted;
  }

  const Graph& graph_;
  std::vector<std::string> names_;
  std::unordered_map<const Node*, int> numbers_;
};

Json rules_of(const Details& details) {
  Json rules = Json::array();
  for (const RuleReport& rule : details.rules)
    rules.push_back({{"name", rule.name}, {"hits", rule.hits}, {"misses", rule.misses}});
  return rules;
}

Json rewrites_of(const Details& details) {
  Json rewrites = Json::array();
  for (const auto& [rule, place, before, after] : details.rewrites)
    rewrites.push_back({{"rule", rule}, {"place", place}, {"before", before}, {"after", after}});
  return rewrites;
}

// Without a '<', nothing in the data can end its script element.
std::string inert(const Json& data) {
  std::string text;
  for (const char letter : data.dump(-1, ' ', false, Json::error_handler_t::replace))
    letter == '<' ? text += "\\u003c" : text += letter;
  return text;
}

}  // namespace

std::string to_html(const Graph& graph, const Report& report, const Details& details) {
  std::vector<Scope> scopes;
  Json roots = {{"forward", add_scopes(graph, Phase::Forward, scopes)}};
  if (graph.has_backward) roots["backward"] = add_scopes(graph, Phase::Backward, scopes);
  const bool has_layout = lay_out(scopes);
  const PageData page(graph);
  const Json data = {{"report", Json::parse(to_json(report))},
                     {"nodes", page.nodes()},
                     {"saved", page.saved()},
                     {"roots", std::move(roots)},
                     {"hasLayout", has_layout},
                     {"scopes", page.scopes(scopes)},
                     {"rules", rules_of(details)},
                     {"rewrites", rewrites_of(details)},
                     {"steps", page.steps(details)},
                     {"sources", details.sources}};
  std::string html = kPageHtml;
  for (const auto& [mark, text] :
       {std::pair<std::string_view, std::string>("/* script */", kPageScript),
        {"/* style */", kPageStyle},
        {"/* data */", inert(data)}}) {
    html.replace(html.find(mark), mark.size(), text);
  }
  return html;
}

}  // namespace graphopt::report
