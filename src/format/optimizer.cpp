#include "format/optimizer.h"

#include "format/json_args.h"
#include "support/format.h"

namespace graphopt {
namespace {

constexpr const char* kKey = "optimizer";

double as_number(const Json& json, const char* what) {
  if (!json.is_number()) fail("\"{}\" must be a number, not {}", what, json.dump());
  return json.get<double>();
}

double number_in(const Json& object, const char* key) {
  return as_number(member(object, key), key);
}

bool flag_in(const Json& object, const char* key) {
  const Json& flag = member(object, key);
  if (!flag.is_boolean()) fail("\"{}\" must be true or false, not {}", key, flag.dump());
  return flag.get<bool>();
}

std::variant<Optimizer::Sgd, Optimizer::Adam> read_algorithm(const Json& group) {
  const std::string& name = as_string(member(group, "algorithm"), "\"algorithm\"");
  if (name == "sgd") {
    return Optimizer::Sgd{number_in(group, "momentum"), number_in(group, "dampening"),
                          flag_in(group, "nesterov")};
  }
  if (name != "adam") fail<UnsupportedError>("'{}' is neither 'sgd' nor 'adam'", name);
  const Json& betas = as_array(member(group, "betas"), "\"betas\"");
  if (betas.size() != 2) fail("\"betas\" must be two numbers");
  return Optimizer::Adam{as_number(betas[0], "betas"), as_number(betas[1], "betas"),
                         number_in(group, "eps"), flag_in(group, "amsgrad"),
                         flag_in(group, "decoupled_weight_decay")};
}

Optimizer read(const Json& description) {
  Optimizer optimizer;
  if (const Json* limit = optional_member(description, "max_grad_norm"))
    optimizer.max_grad_norm = as_number(*limit, "max_grad_norm");
  for (const Json& entry : as_array(member(description, "groups"), "\"groups\"")) {
    Optimizer::Group group{read_algorithm(entry), number_in(entry, "weight_decay"),
                           flag_in(entry, "maximize")};
    for (const Json& label : as_array(member(entry, "parameters"), "\"parameters\""))
      group.parameters.push_back(as_string(label, "a parameter's label"));
    optimizer.groups.push_back(std::move(group));
  }
  return optimizer;
}

}  // namespace

bool has_optimizer(const Graph& graph) {
  return Json::parse(graph.metadata, nullptr, false).contains(kKey);
}

Optimizer read_optimizer(const Graph& graph) {
  return in_context([] { return "the optimizer in the metadata"; },
                    [&] { return read(Json::parse(graph.metadata).at(kKey)); });
}

void remove_optimizer(Graph& graph) {
  Json metadata = Json::parse(graph.metadata);
  metadata.erase(kKey);
  graph.metadata = metadata.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace graphopt
