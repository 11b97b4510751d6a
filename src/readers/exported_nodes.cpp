#include "readers/exported_nodes.h"

#include <array>
#include <ranges>

#include "graphopt/json.h"
#include "import/mutation.h"
#include "readers/conventions.h"
#include "support/format.h"

namespace graphopt::readers {
namespace {

const std::string& name_of(const Json& json) { return as_string(member(json, "name"), "a name"); }

const Json& list_in(const Json& object, const char* key) {
  return as_array(member(object, key), key);
}

const Json& inner_graph(const Json& argument) {
  return member(member(argument, "as_graph"), "graph");
}

// The innermost frame that is the user's, or else the innermost.
std::string source_of(std::string_view trace) {
  constexpr std::string_view kFile = "File \"";
  constexpr std::string_view kLine = "\", line ";
  std::string source;
  bool is_users = false;
  for (size_t at = 0; (at = trace.find(kFile, at)) != std::string_view::npos;) {
    at += kFile.size();
    const size_t end = trace.find(kLine, at);
    if (end == std::string_view::npos) break;
    const std::string_view path = trace.substr(at, end - at);
    const std::string_view rest = trace.substr(end + kLine.size());
    if (is_users && is_library_file(path)) continue;
    is_users = !is_library_file(path);
    source = source_line(path, rest.substr(0, rest.find(',')));
  }
  return source;
}

Arg plain_arg(const std::string& kind, const Json& value) {
  constexpr std::array kFormats = {"contiguous_format", "channels_last", "channels_last_3d",
                                   "preserve_format"};
  constexpr int64_t kStrided = 7;
  if (kind == "as_none") return {};
  if (kind == "as_bool") return value == true;
  if (kind == "as_int") return as_integer(value, "an integer");
  if (kind == "as_string") return as_string(value, "a string");
  if (kind == "as_scalar_type") return exported_dtype(value);
  if (kind == "as_device") return Tag{Tag::Kind::Device, exported_device(value)};
  if (kind == "as_layout" && value == kStrided) return Tag{Tag::Kind::Layout, "strided"};
  if (kind == "as_memory_format" && value >= 1 && value <= kFormats.size())
    return Tag{Tag::Kind::MemoryFormat, kFormats.at(as_integer(value, "a memory format") - 1)};
  if (kind == "as_operator")
    return Tag{Tag::Kind::Op, as_string(value, "an op").substr(std::size("torch.ops.") - 1)};
  if (kind == "as_complex") {
    const auto part = [&](const char* key) {
      return plain_arg("as_float", member(value, key)).to_real().example();
    };
    return std::complex(part("real"), part("imag"));
  }
  if (kind != "as_float") fail<UnsupportedError>("an argument of the kind '{}'", kind);
  const std::map<Json, Json> words = {{"Infinity", "inf"}, {"-Infinity", "-inf"}, {"NaN", "nan"}};
  return read_arg({{"float", words.contains(value) ? words.at(value) : value}}, {}, {});
}

// For a list, the kind of its elements; "" for any that is a union itself.
std::optional<std::string> element_kind(const std::string& kind) {
  static const std::map<std::string, std::string> kinds = {{"as_tensors", "as_tensor"},
                                                           {"as_ints", "as_int"},
                                                           {"as_floats", "as_float"},
                                                           {"as_strings", "as_string"},
                                                           {"as_bools", "as_bool"},
                                                           {"as_sym_ints", "as_sym_int"},
                                                           {"as_sym_floats", "as_sym_float"},
                                                           {"as_sym_bools", "as_sym_bool"},
                                                           {"as_int_lists", "as_ints"},
                                                           {"as_float_lists", "as_floats"},
                                                           {"as_nested_tensors", "as_tensors"},
                                                           {"as_optional_tensors", ""}};
  return kinds.contains(kind) ? std::optional(kinds.at(kind)) : std::nullopt;
}

// An Argument that is a list as its elements, and any other as itself.
std::vector<Json> elements(const Json& argument) {
  const auto [kind, value] = Variant(argument);
  const auto element = element_kind(kind);
  if (!element) return {argument};
  std::vector<Json> items;
  for (const Json& item : as_array(value, "a list"))
    items.push_back(element->empty() ? item : Json{{*element, item}});
  return items;
}

}  // namespace

Value* ExportedNodes::lookup(const std::string& name) {
  if (values_.contains(name)) return values_.at(name);
  if (!makers_.contains(name)) fail("'{}' is not defined before this use", name);
  return values_[name] = makers_.at(name)();
}

Value* ExportedNodes::add_input(const Json& argument, const std::string& label) {
  Graph& graph = recorder_.graph();
  if (const Json* tensor = optional_member(argument, "as_tensor")) {
    const std::string& name = name_of(*tensor);
    const TensorType type = sizes_.type(member(member(body_, "tensor_values"), name.c_str()));
    return values_[name] = graph.add_input(name, type, {.label = label});
  }
  if (!argument.contains("as_sym_int")) return nullptr;
  const Number size = number(argument).value();
  if (!std::holds_alternative<Sym>(size)) fail("'{}' is not an integer", label);
  return graph.add_input("size", {.dtype = DType::I64},
                         {.label = label, .integer = std::get<Sym>(size)});
}

std::optional<Number> ExportedNodes::number(const Json& argument) const {
  const auto [kind, value] = Variant(argument);
  if (kind != "as_sym_int" && kind != "as_sym_float" && kind != "as_sym_bool") return std::nullopt;
  const Json* name = optional_member(value, "as_name");
  if (name == nullptr) return sizes_.number(value);
  const Json& table = member(body_, (kind.substr(3) + "_values").c_str());
  return sizes_.number(member(table, as_string(*name, "a name").c_str()));
}

Arg ExportedNodes::arg(const Json& argument) {
  const auto [kind, value] = Variant(argument);
  if (kind == "as_tensor") return lookup(name_of(value));
  if (kind == "as_optional_tensor") return arg(value);
  if (const auto symbolic = number(argument)) {
    if (auto plain = to_arg(*symbolic)) return *std::move(plain);
    return recorder_.assume(std::get<Condition>(*symbolic), "the model branches on its sizes");
  }
  if (!element_kind(kind)) return plain_arg(kind, value);
  Arg::List items;
  for (const Json& item : elements(argument)) items.push_back(arg(item));
  return items;
}

void ExportedNodes::run() {
  for (const Json& node : list_in(body_, "nodes")) {
    if (const Json* metadata = optional_member(node, "metadata")) set_origin(*metadata);
    const std::string source = recorder_.origin.source;
    const std::string& target = as_string(member(node, "target"), "a node's target");
    in_context([&] { return source.empty() ? target : fmt::format("{}: {}", source, target); },
               [&] { read_node(node); });
  }
}

void ExportedNodes::set_origin(const Json& metadata) {
  const auto text = [&](const char* key) {
    const Json* value = optional_member(metadata, key);
    return value != nullptr ? as_string(*value, key) : "";
  };
  recorder_.origin = {.source = source_of(text("stack_trace"))};
  std::vector<Module>& modules = recorder_.graph().modules;
  int& parent = recorder_.origin.module;
  // Each entry is "key,path,class", and a module has a key for each call.
  for (const auto range : std::views::split(text("nn_module_stack"), ';')) {
    const std::string entry(range.begin(), range.end());
    const size_t first = entry.find(',');
    const size_t last = entry.rfind(',');
    if (first == last) continue;
    const auto [found, is_new] = modules_.emplace(std::pair(parent, entry.substr(0, first)),
                                                  static_cast<int>(modules.size()));
    if (is_new)
      modules.push_back(
          {entry.substr(first + 1, last - first - 1), entry.substr(last + 1), parent});
    parent = found->second;
  }
}

void ExportedNodes::add_outputs(const Json& argument, std::vector<Output>& outputs) const {
  for (const Json& item : elements(argument)) {
    Output& output = outputs.emplace_back();
    const auto [kind, value] = Variant(item);
    if (kind == "as_tensor") {
      output.name = name_of(value);
      output.meta = &member(member(body_, "tensor_values"), output.name.c_str());
    } else if (kind == "as_sym_int" && value.contains("as_name")) {
      output.size =
          &member(member(body_, "sym_int_values"), as_string(value["as_name"], "a name").c_str());
    }
  }
}

void ExportedNodes::read_node(const Json& node) {
  constexpr std::string_view kOps = "torch.ops.";
  const auto& target = node["target"].get_ref<const std::string&>();
  std::vector<Output> outputs;
  bool has_only_numbers = !list_in(node, "outputs").empty();
  for (const Json& output : node["outputs"]) {
    add_outputs(output, outputs);
    has_only_numbers = has_only_numbers && Variant(output).kind.starts_with("as_sym_");
  }
  const bool reads_data = target.starts_with("torch.ops.aten.item.") ||
                          target.starts_with("torch.ops.aten._local_scalar_dense.");
  // The file has the expression for each number.
  if (has_only_numbers && !reads_data) return;
  if (target == "_operator.getitem") {  // of an op whose other results are unused
    const Json& inputs = list_in(node, "inputs");
    const Arg::List items = arg(member(inputs.at(0), "arg")).as<Arg::List>();
    return bind_results(outputs, {items.at(arg(member(inputs.at(1), "arg")).as<Sym>().example())},
                        SIZE_MAX);
  }
  if (!target.starts_with(kOps))
    fail<UnsupportedError>("it is not an op\n  help: call run_decompositions({{}}) before saving");
  read_op(node, target.substr(kOps.size()), outputs);
}

void ExportedNodes::read_op(const Json& node, const std::string& name,
                            const std::vector<Output>& outputs) {
  Graph& graph = recorder_.graph();
  const Json& inputs = list_in(node, "inputs");
  if (name == "aten._assert_scalar.default") {
    const auto holds = number(member(inputs.at(0), "arg"));
    if (holds && std::holds_alternative<Condition>(*holds))
      graph.require(std::get<Condition>(*holds), "the model checks its sizes");
    return;
  }
  const bool is_higher_order = name.starts_with("higher_order.");
  std::optional<std::string> late;
  for (const Output& output : outputs) {
    if (output.size != nullptr && !late) late = sizes_.unbound_symbol(*output.size);
    if (output.meta == nullptr) continue;
    for (const Json& size : list_in(*output.meta, "sizes")) {
      if (!late) late = sizes_.unbound_symbol(size);
    }
  }
  if (late && !is_higher_order) {
    recorder_.next_late_size = recorder_.new_late_size(sizes_.bounds(*late));
    sizes_.bind(*late, *recorder_.next_late_size);
  }
  const std::optional<Types> recorded = recorded_types(outputs);
  const size_t first_new = graph.value_count();
  Results results;
  if (is_higher_order) {
    results = read_higher_order(node, name, recorded ? &*recorded : nullptr);
  } else {
    Keywords keywords;
    for (const Json& input : inputs)
      keywords.emplace_back(name_of(input), arg(member(input, "arg")));
    const Op& op = graph.ops().get(name);
    const Types none;
    const Types* types = op.schema.results.empty() ? &none : recorded ? &*recorded : nullptr;
    results = recorder_.call(op, op.schema.bind({}, std::move(keywords)), types);
  }
  // graphopt may know as an expression what PyTorch gave a symbol of its own.
  if (const std::optional<Sym> unused = std::exchange(recorder_.next_late_size, {})) {
    const Arg& first = results.at(0);
    const Shape found =
        first.is<Value*>() ? first.as<Value*>()->type().sizes : Shape{first.as<Sym>()};
    const Shape expected =
        first.is<Value*>() ? sizes_.type(*outputs[0].meta).sizes : Shape{*unused};
    const size_t dim = std::ranges::find(expected, *unused) - expected.begin();
    if (dim >= found.size()) fail<UnsupportedError>("a size of its result depends on the data");
    sizes_.bind(late.value(), found[dim]);
    std::erase(graph.symbols, *unused);
  }
  bind_results(outputs, results, first_new);
}

std::optional<Types> ExportedNodes::recorded_types(const std::vector<Output>& outputs) const try {
  Types types;
  for (const Output& output : outputs)
    types.push_back(output.meta != nullptr ? std::optional(sizes_.type(*output.meta))
                                           : std::nullopt);
  return types;
} catch (const UnsupportedError&) {
  return std::nullopt;
}

void ExportedNodes::bind_results(const std::vector<Output>& outputs, const Results& results,
                                 size_t first_new) {
  const std::optional<Types> recorded = recorded_types(outputs);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].meta == nullptr) continue;
    if (i >= results.size())
      fail("it has {} results, but {} are recorded", results.size(), outputs.size());
    if (!results[i].is<Value*>()) continue;
    Value* value = values_[outputs[i].name] = results[i].as<Value*>();
    if (value->producer() != nullptr && std::cmp_greater_equal(value->id(), first_new))
      value->set_name(outputs[i].name);
    if (i == 0 && recorded && !same_example_shape(value->type(), recorded->at(0).value()))
      fail("its result is recorded as {}, but its arguments give {}", *recorded->at(0),
           value->type());
  }
}

Results ExportedNodes::read_higher_order(const Json& node, const std::string& name,
                                         const Types* recorded) {
  std::vector<const Json*> given;
  for (const Json& input : node["inputs"]) given.push_back(&member(input, "arg"));
  const auto from = [&](size_t start) {
    if (given.size() <= start) fail("it has too few arguments");
    return inline_graph(inner_graph(*given[start]),
                        {given.begin() + std::ptrdiff_t(start) + 1, given.end()});
  };
  if (name == "higher_order.wrap_with_set_grad_enabled") return from(1);
  if (name == "higher_order.wrap_with_autocast") {
    if (given.size() > 2 && arg(*given[2]) != Arg(false))
      fail<UnsupportedError>(
          "autocast is not supported\n  help: run_decompositions({{}}) spells out its casts");
    return from(4);
  }
  OpTable& ops = recorder_.graph().ops();
  if (name.starts_with("higher_order.auto_functionalized") && recorded != nullptr &&
      !given.empty()) {
    Keywords keywords;
    for (size_t i = 1; i < given.size(); ++i)
      keywords.emplace_back(name_of(node["inputs"][i]), arg(*given[i]));
    Builder builder = recorder_.builder();
    const std::vector<Value*> values = add_auto_functionalized(
        builder, ops.get(arg(*given[0]).as<Tag>().name), std::move(keywords), name.ends_with("v2"),
        *recorded, recorder_.origin, Phase::Forward);
    return {values.begin(), values.end()};
  }
  const Op& op = ops.get(name);
  if (given.size() != 4) fail("it takes 4 arguments");
  const Origin origin = recorder_.origin;
  std::vector<Arg> args;
  for (const Json* argument : given) {
    if (argument->contains("as_graph")) {
      args.emplace_back(subgraph(inner_graph(*argument)));
    } else {
      const Arg::List operands = operand_list(*argument);
      args.push_back(op.schema.parameters[args.size()].is_list ? Arg(operands) : operands.at(0));
    }
  }
  recorder_.origin = origin;
  return recorder_.add(op, op.schema.bind(std::move(args)));
}

// Branches and loops take their numbers as tensors.
Arg::List ExportedNodes::operand_list(const Json& argument) {
  Arg::List operands;
  for (const Json& item : elements(argument)) {
    std::optional<Number> size = number(item);
    if (!size) size = to_number(arg(item));
    operands.push_back(size ? Arg(recorder_.tensor_of(*size)) : arg(item));
  }
  return operands;
}

Results ExportedNodes::inline_graph(const Json& graph, const std::vector<const Json*>& operands) {
  ExportedNodes inner(graph, recorder_, sizes_);
  inner.modules_ = modules_;
  const Json& inputs = list_in(graph, "inputs");
  if (inputs.size() != operands.size()) fail("its graph takes {} operands", inputs.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    if (const Json* tensor = optional_member(inputs[i], "as_tensor"))
      inner.values_[name_of(*tensor)] = arg(*operands[i]).as<Value*>();
  }
  inner.run();
  modules_ = inner.modules_;
  Results results;
  for (const Json& output : list_in(graph, "outputs"))
    results.push_back(inner.number(output) ? Arg() : inner.arg(output));
  return results;
}

std::string ExportedNodes::subgraph(const Json& graph) {
  Graph branch({std::shared_ptr<OpTable>(), &recorder_.graph().ops()});
  branch.symbols = recorder_.graph().symbols;
  Recorder recorder(branch, recorder_.keep());
  ExportedNodes inner(graph, recorder, sizes_);
  for (const Json& input : list_in(graph, "inputs")) {
    if (inner.add_input(input, "") == nullptr) branch.add_input("unused", {.dtype = DType::I64});
  }
  inner.run();
  for (const Json& output : list_in(graph, "outputs"))
    recorder.add_output(inner.operand_list(output).at(0).as<Value*>());
  recorder.finish();
  return to_json(branch);
}

}  // namespace graphopt::readers
