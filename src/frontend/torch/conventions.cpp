#include "frontend/torch/conventions.h"

#include <cmath>

#include "support/format.h"

namespace graphopt::readers {

Json describe_container(const std::string& type, Json context, std::vector<Json> items) {
  return {{"type", type}, {"context", std::move(context)}, {"items", std::move(items)}};
}

Json describe_constant(const Arg& value) {
  Json literal = write_arg(value, [](const Arg& arg) {
    if (arg.is<std::string>()) return Json(arg.as<std::string>());
    const bool is_finite = arg.is<Real>() && std::isfinite(arg.as<Real>().example());
    return is_finite ? Json(arg.as<Real>().example()) : Json();
  });
  return {{"constant", std::move(literal)}};
}

Json describe_output(Recorder& recorder, Value* value) {
  return {{"tensor", recorder.add_output(value)}};
}

Json describe_output(Recorder& recorder, const Number& number) {
  const std::optional<Arg> plain = to_arg(number);
  if (plain && plain->to_real().is_constant()) return describe_constant(*plain);
  return {{"number", recorder.add_output(recorder.tensor_of(number))}};
}

Json named(const std::string& name, const Json& description) {
  Json entry = {{"name", name}};
  entry.update(description);
  return entry;
}

void set_convention(Recorder& recorder, const std::vector<Json>& arguments, const Json& result) {
  const Json metadata = {
      {"python",
       {{"arguments", arguments}, {"result", result}, {"frozen", recorder.frozen_inputs}}}};
  recorder.graph().metadata = metadata.dump(-1, ' ', false, Json::error_handler_t::replace);
}

void allow_any_strides(Graph& graph) {
  Json metadata = graph.metadata.empty() ? Json::object() : Json::parse(graph.metadata);
  metadata["any_strides"] = true;
  graph.metadata = metadata.dump();
}

bool is_library_file(std::string_view path) {
  return path.find("/torch/") != std::string_view::npos ||
         path.find("\\torch\\") != std::string_view::npos || path.starts_with("<eval_with_key>");
}

std::string source_line(std::string_view path, std::string_view line) {
  return fmt::format("{}:{}", path.substr(path.find_last_of("/\\") + 1), line);
}

}  // namespace graphopt::readers
