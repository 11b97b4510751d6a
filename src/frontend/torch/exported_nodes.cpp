#include "frontend/torch/exported_nodes.h"

#include <ranges>

#include "frontend/mutation.h"
#include "frontend/torch/conventions.h"
#include "frontend/torch/effects.h"
#include "frontend/torch/exported_schema.h"
#include "frontend/torch/quantization.h"
#include "ir/writes.h"
#include "support/format.h"

namespace graphopt::readers {
namespace {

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
    const Json& meta = member(member(body_, "tensor_values"), name.c_str());
    if (meta.value("requires_grad", Json()) != true)
      recorder_.frozen_inputs.push_back(static_cast<int>(graph.inputs().size()));
    return values_[name] = graph.add_input(name, sizes_.type(meta), {.label = label});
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
  if (!is_list_kind(kind)) return plain_arg(kind, value);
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
  const bool is_op = target.starts_with(kOps);
  const std::string name = is_op ? target.substr(kOps.size()) : "";
  const std::string family = op_family(name);
  if (is_among(family, "aten.sym_stride aten.sym_storage_offset"))
    return require_recorded_layout(node, name);
  // The file has the expression for each number that follows from sizes.
  if (has_only_numbers && (!is_op || is_among(family, "aten.sym_size aten.sym_numel"))) return;
  if (family == "export.access_subclass_inner_tensor")
    return read_inner_tensor(node, outputs.at(0).name);
  if (target == "_operator.getitem") {  // of an op whose other results are unused
    const Json& inputs = list_in(node, "inputs");
    const Arg::List items = arg(member(inputs.at(0), "arg")).as<Arg::List>();
    return bind_results(outputs, {items.at(arg(member(inputs.at(1), "arg")).as<Sym>().example())},
                        SIZE_MAX);
  }
  if (!is_op)
    fail<UnsupportedError>("it is not an op\n  help: call run_decompositions({{}}) before saving");
  read_op(node, name, outputs);
}

void ExportedNodes::read_inner_tensor(const Json& node, const std::string& result) {
  const Json& inputs = list_in(node, "inputs");
  const auto wrapper = wrappers_.find(name_of(member(member(inputs.at(0), "arg"), "as_tensor")));
  if (wrapper == wrappers_.end())
    fail<UnsupportedError>("only a stored tensor can be a subclass\n  help: use torch.compile");
  const std::string name = text_in(member(inputs.at(1), "arg"), "as_string");
  const Parts part = wrapper->second;
  define(result, [=] { return part(name); });
  define_wrapper(result, [=](const std::string& path) { return part(name + "." + path); });
}

// The numbers that the model read from stride() during export are those of the record.
void ExportedNodes::require_recorded_layout(const Json& node, const std::string& observer) {
  const Json& operand = member(member(list_in(node, "inputs").at(0), "arg"), "as_tensor");
  Value* value = lookup(name_of(operand));
  recorder_.layouts().require_strides(value, observer);
  const TensorType recorded =
      sizes_.type(member(member(body_, "tensor_values"), name_of(operand).c_str()));
  for (int dim = 0; dim < std::min(recorded.rank(), value->type().rank()); ++dim) {
    if (recorded.sizes[dim].example() <= 1 ||
        recorded.strides[dim].example() == value->type().strides[dim].example())
      continue;
    fail<UnsupportedError>(
        "it depends on how a tensor lies in memory, which is {} in eager but was {} during export\n"
        "  help: give the tensor a layout first, with clone(memory_format=torch.contiguous_format)",
        value->type(), recorded);
  }
}

// An op such as t_ changes the tensor itself, under all of its names.
void ExportedNodes::rename(const Value* before, Value* after) {
  if (before == after) return;
  for (auto& [name, value] : values_) {
    if (value == before) value = after;
  }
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
    if (const auto pieces = expand_quantization(recorder_, name, keywords))
      return bind_results(outputs, *pieces, first_new);
    const Op& op = graph.ops().get(name);
    const Types none;
    const Types* types = op.schema.results.empty() ? &none : recorded ? &*recorded : nullptr;
    if (addresses_storage(op)) require_recorded_layout(node, short_op_name(op));
    const std::vector<Arg> args = op.schema.bind({}, std::move(keywords));
    results = recorder_.call(op, args, types);
    const std::vector<Value*> written = written_operands({graph, op, args});
    if (written.size() == 1 && results.size() == 1 && op.schema.results.at(0).is_written)
      rename(written[0], results[0].as<Value*>());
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
  if (name == "higher_order.wrap_with_set_grad_enabled") {
    const bool outer = std::exchange(recorder_.is_grad_enabled, arg(*given.at(0)) == Arg(true));
    Results results = from(1);
    recorder_.is_grad_enabled = outer;
    return results;
  }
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
    const Json* tensor = optional_member(inputs[i], "as_tensor");
    if (tensor == nullptr) continue;
    const std::string& outer = name_of(member(*operands[i], "as_tensor"));
    if (wrappers_.contains(outer) && !values_.contains(outer)) {
      inner.define(name_of(*tensor), [this, outer] { return lookup(outer); });
      inner.define_wrapper(name_of(*tensor), wrappers_.at(outer));
    } else {
      inner.values_[name_of(*tensor)] = lookup(outer);
    }
  }
  const std::map<std::string, Value*> given = inner.values_;
  inner.run();
  for (const auto& [name, value] : given) rename(value, inner.values_.at(name));
  modules_ = inner.modules_;
  Results results;
  for (const Json& output : list_in(graph, "outputs"))
    results.push_back(inner.number(output) ? Arg() : inner.arg(output));
  return results;
}

Subgraph ExportedNodes::subgraph(const Json& graph) {
  Graph branch(recorder_.graph().shared_ops());
  branch.symbols = recorder_.graph().symbols;
  branch.default_dtype = recorder_.graph().default_dtype;
  Recorder recorder(branch, recorder_.keep());
  ExportedNodes inner(graph, recorder, sizes_);
  for (const Json& input : list_in(graph, "inputs")) {
    if (inner.add_input(input, "") == nullptr) branch.add_input("unused", {.dtype = DType::I64});
  }
  inner.run();
  for (const Json& output : list_in(graph, "outputs"))
    recorder.add_output(inner.operand_list(output).at(0).as<Value*>());
  recorder.finish();
  // Which of the model's inputs the branch's own follow from is not tracked.
  if (recorder.layouts().inputs_matter()) recorder_.layouts().note_that_inputs_matter();
  return branch.clone();
}

}  // namespace graphopt::readers
