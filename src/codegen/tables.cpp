// Writes the tables of runtime/program.h.
#include <algorithm>
#include <map>

#include "codegen/backend.h"
#include "codegen/cxx_text.h"
#include "codegen/formula_writer.h"
#include "codegen/launch_cost.h"
#include "codegen/symbol_binding.h"
#include "format/json_text.h"
#include "graphopt/abi.h"
#include "ir/dlpack_types.h"
#include "loops/magnitudes.h"
#include "support/encoding.h"
#include "support/format.h"
#include "support/stable_hash.h"

namespace graphopt {
namespace {

// A C++ array, and the Table that refers to it.
struct Array {
  const char* type;
  const char* name;
  std::vector<std::string> entries;

  [[nodiscard]] std::string definition(const char* separator = ",\n  ") const {
    if (entries.empty()) return "";
    return fmt::format("static {} const {}[] = {{\n  {}}};\n\n", type, name,
                       fmt::join(entries, separator));
  }
  [[nodiscard]] std::string table() const {
    return entries.empty() ? "{}" : fmt::format("{{{}, {}}}", name, entries.size());
  }
};

std::string byte_literal(std::string_view bytes) {
  std::string text = "\"";
  for (const char byte : bytes)
    fmt::format_to(std::back_inserter(text), "\\x{:02x}", static_cast<uint8_t>(byte));
  return text + '"';
}

// Only what captured the graph knows whether the model looks at its inputs' strides.
bool takes_any_strides(const Graph& graph) {
  const Json metadata = Json::parse(graph.metadata, nullptr, false);
  return metadata.is_object() && metadata.value("any_strides", Json()) == true;
}

class TableWriter {
 public:
  TableWriter(const Backend& backend, const Graph& graph, const LoopProgram& program,
              const std::vector<Launch>& launches, const MemoryPlan& memory)
      : backend_(backend),
        graph_(graph),
        program_(program),
        memory_(memory),
        bindings_(graph, launches),
        flags_(program.buffers.size()) {}

  Source run(const std::vector<Launch>& launches, const std::vector<Source>& subgraphs) {
    for (const Source& subgraph : subgraphs) add_subgraph(subgraph);
    emit_kernels(launches);
    for (const Launch& launch : launches) add_step(launch);
    for (const auto& [bytes, first, last, held, heir] : memory_.allocations) {
      allocations_.entries.push_back(fmt::format(
          "{{{}, {}, {}, {}, {}}}", place({bindings_.room_for(bytes)}), first, last, held, heir));
    }
    add_inputs();
    add_results();
    add_saved();
    std::string text = functions();
    text += constants();
    for (const Array* array : {&inputs_, &outputs_, &tangents_, &gradients_, &steps_, &tensors_,
                               &allocations_, &constants_, &formulas_, &symbols_, &observations_,
                               &late_steps_, &guards_, &subprograms_, &saved_}) {
      text += array->definition();
    }
    text += integers_.definition(", ");
    const uint64_t identity = stable_hash(text);
    const auto forward_steps = std::ranges::count(launches, Phase::Forward, &Launch::phase);
    source_.tables +=
        text +
        fmt::format(
            "constexpr Program program = {{\n"
            "  description, {}U, missing_extension, {}_device, {}, {}, {},\n  {}, {}, {}, {},\n"
            "  {}, {}, {}, {}, {}, {}, {}, {}, {}, {},\n  {}, {}, {}, {}, {}, bind, "
            "failed_guard, evaluate,\n  {}, {}, {}, {}, {}, {}, {}}};\n\n",
            identity, backend_.name(), graph_.has_backward, is_random_[0], is_random_[1],
            inputs_.table(), outputs_.table(), tangents_.table(), gradients_.table(),
            steps_.table(), std::ranges::count(launches, true, &Launch::is_frozen), forward_steps,
            tensors_.table(), allocations_.table(), constants_.table(), integers_.table(),
            formulas_.table(), values_.size(), reals_.size(), symbols_.table(),
            observations_.table(), late_steps_.table(), guards_.table(), subprograms_.table(),
            saved_.table(),
            std::ranges::any_of(graph_.nodes(),
                                [](const Node* node) { return node->origin.checkpoint >= 0; }),
            memory_.has_holder ? fmt::format("open_{}_holder", backend_.name()) : "nullptr",
            memory_.held_count, memory_.saved_held_count, backend_.varying(launches),
            backend_.replays());
    return std::move(source_);
  }

 private:
  void add_subgraph(const Source& subgraph) {
    const std::string name = fmt::format("subgraph_{}", subprograms_.entries.size());
    subprograms_.entries.push_back(fmt::format("&{}::program", name));
    source_.tables +=
        fmt::format("namespace {0} {{\n\n{1}}}  // namespace {0}\n\n", name, subgraph.tables);
    source_.add_code_of(subgraph);
    for (size_t i = kernel_numbers_.size(); i < source_.kernels.size(); ++i)
      kernel_numbers_.emplace(source_.kernels[i].body, i);
  }

  // Puts the values side by side in the table of integers, and returns the first one's position.
  int place(const Shape& values) {
    const auto [entry, is_new] =
        places_.emplace(values, static_cast<int>(integers_.entries.size()));
    if (!is_new) return entry->second;
    for (const Sym& value : values) {
      if (!value.is_constant()) {
        const int index = values_.emplace(value, static_cast<int>(values_.size())).first->second;
        formulas_.entries.push_back(fmt::format("{{{}, {}}}", integers_.entries.size(), index));
      }
      integers_.entries.push_back(cxx_integer(value.example()));
    }
    return entry->second;
  }

  std::string range(const Shape& values) {
    return fmt::format("{{{}, {}}}", place(values), values.size());
  }

  std::string tensor(int buffer, const TensorType* type = nullptr) {
    constexpr std::array kStorages = {"Arena",   "Input",    "Output",
                                      "Tangent", "Gradient", "Constant"};
    const Buffer& storage = program_.buffers[buffer];
    int index = storage.index;
    if (storage.kind == Buffer::Kind::Temporary) index = memory_.allocation_of[buffer];
    if (storage.kind == Buffer::Kind::Constant) {
      index = used_constants_.emplace(storage.index, static_cast<int>(used_constants_.size()))
                  .first->second;
    }
    const std::string head =
        fmt::format("Storage::{}, {}", kStorages[static_cast<size_t>(storage.kind)], index);
    if (type == nullptr) return "{" + head + "}";
    Shape numbers = {type->offset};
    numbers.insert(numbers.end(), type->sizes.begin(), type->sizes.end());
    numbers.insert(numbers.end(), type->strides.begin(), type->strides.end());
    const DLDataType dtype = to_dlpack(type->dtype);
    return fmt::format("{{{}, {}, {}, {}{}}}", head, dtype.code, dtype.bits, range(numbers),
                       storage.is_frozen ? ", true" : "");
  }

  void emit_kernels(const std::vector<Launch>& launches) {
    for (const Launch& launch : launches) {
      const auto* kernel = std::get_if<Kernel>(&launch.work);
      if (kernel == nullptr) continue;
      emitted_.push_back(backend_.emit(*kernel, program_.buffers));
      kernel->for_each_node(
          [&](const ExprNode& node) { index_bounds_.add_unbounded_operands(node); });
    }
    settle_constants(emitted_);
  }

  // Returns the kernel's number in the library. Equal bodies share one.
  size_t add_kernel(const std::string& body, const Launch& launch) {
    const auto [entry, is_new] = kernel_numbers_.emplace(body, kernel_numbers_.size());
    if (!is_new) return entry->second;
    source_.kernels.push_back(
        {body, fmt::format("kernel_{}, first used for {}", entry->second, origin(launch))});
    return entry->second;
  }

  std::string use_factory(const std::string& name) {
    return "make_" + *source_.routines.insert(name).first;
  }

  static std::string origin(const Launch& launch) {
    return quote(launch.node != nullptr ? describe(*launch.node) : to_string(launch.phase));
  }

  void add_step(const Launch& launch) {
    const size_t first_tensor = tensors_.entries.size();
    const size_t first_real = reals_.size();
    std::string function;
    std::string name;
    std::string text;
    Shape integers;
    source_.kernel_of.push_back(-1);
    if (const auto* kernel = std::get_if<Kernel>(&launch.work)) {
      const KernelSource& emitted = emitted_[added_kernels_++];
      const size_t number = add_kernel(emitted.body(), launch);
      source_.kernel_of.back() = static_cast<int>(number);
      name = fmt::format("kernel_{}", number);
      function = source_.kernels[number].name() + ", " + use_factory(backend_.name() + "_kernel");
      for (const int buffer : emitted.arguments.buffers) tensors_.entries.push_back(tensor(buffer));
      integers = emitted.settings;
      integers.insert(integers.end(), emitted.arguments.integers.begin(),
                      emitted.arguments.integers.end());
      reals_.insert(reals_.end(), emitted.arguments.reals.begin(), emitted.arguments.reals.end());
      kernel->for_each_node([&](const ExprNode& node) {
        if (node.kind == ExprNode::Kind::Random)
          is_random_[static_cast<size_t>(launch.phase)] = true;
      });
    } else {
      const auto& call = std::get<RoutineCall>(launch.work);
      function = (call.function ? "&" + entry_name(*call.function) : "{}") + ", " +
                 (call.is<BindSize>() ? "nullptr" : use_factory(backend_.factory(call)));
      if (call.function && std::ranges::count(source_.natives, call.function) == 0)
        source_.natives.push_back(call.function);
      EncodedRoutine encoded = call.encoded();
      for (const std::optional<Strided>& operand : encoded.tensors)
        tensors_.entries.push_back(operand ? tensor(operand->buffer, &operand->type) : "{}");
      name = call.function ? call.function->symbol : call.name();
      integers = std::move(encoded.integers);
      text = std::move(encoded.text);
      reals_.insert(reals_.end(), encoded.reals.begin(), encoded.reals.end());
    }
    const std::string own_integers = range(integers);
    const auto [flops, bytes] = cost_of(launch, program_.buffers);
    steps_.entries.push_back(fmt::format("{{{}, {{{}, {}}}, {}, {{{}, {}}}, {}, {}, {}, {}}}",
                                         function, first_tensor,
                                         tensors_.entries.size() - first_tensor, own_integers,
                                         first_real, reals_.size() - first_real, quote(text),
                                         origin(launch), quote(name), place({flops, bytes})));
    if (launch.phase == Phase::Forward) return;
    for (const int buffer :
         std::visit([](const auto& step) { return accesses(step); }, launch.work).reads) {
      flags_[buffer] |= GRAPHOPT_SAVED;
    }
  }

  std::string port(const std::string& name, const Strided& view, unsigned flags, int of,
                   const std::string& more = "") {
    TensorType shown = view.type;
    shown.offset = 0;
    return fmt::format("{{{}, {}, {}, {}, {}, {}{}}}", quote(name), quote(to_string(shown)),
                       tensor(view.buffer, &view.type), flags, of,
                       place({bindings_.room_for(program_.buffers[view.buffer].bytes())}), more);
  }

  // Whether another input or an output shares its storage, and would not share a copy's.
  [[nodiscard]] bool is_aliased(int input) const {
    return graph_.inputs()[input].aliases >= 0 ||
           std::ranges::count(graph_.inputs(), input, &Input::aliases) > 0 ||
           std::ranges::count(program_.outputs, input, &Strided::buffer) > 0;
  }

  // The inputs' buffers come first, in their order.
  void add_inputs() {
    for (const Exit& mutation : graph_.exits(Exit::Kind::Mutation)) {
      flags_[mutation.input] |= mutation.phase == Phase::Forward
                                    ? GRAPHOPT_MUTATED
                                    : GRAPHOPT_MUTATED_IN_BACKWARD | GRAPHOPT_SAVED;
    }
    const bool copies_inputs = backend_.name() == "cpu" && takes_any_strides(graph_);
    std::vector<int> groups;
    for (const Input& input : graph_.inputs()) {
      const int index = input.value->index();
      unsigned flags = flags_[index];
      if (input.role == Input::Role::Parameter) flags |= GRAPHOPT_PARAMETER;
      if (input.role == Input::Role::Buffer) flags |= GRAPHOPT_BUFFER;
      if (input.integer) flags |= GRAPHOPT_INTEGER;
      if (program_.buffers[index].is_frozen) flags |= GRAPHOPT_FROZEN;
      groups.push_back(input.aliases >= 0 ? groups[input.aliases] : index);
      // An integer input's value stands where a tensor's offset does.
      Strided view{index, input.value->type()};
      const bool is_checked =
          input.integer || std::ranges::count(program_.inputs_with_fixed_offset, index) > 0;
      view.type.offset = is_checked ? input.integer.value_or(view.type.offset) : 0;
      const bool may_be_copied = copies_inputs && !is_checked && !is_aliased(index);
      inputs_.entries.push_back(
          port(input.label, view, flags, -1,
               fmt::format(", {}, {}, {}", groups.back(), is_checked, may_be_copied)));
    }
  }

  void add_results() {
    for (const Strided& output : program_.outputs) {
      const Buffer& storage = program_.buffers[output.buffer];

      const bool is_owner =
          storage.kind == Buffer::Kind::Output && storage.index == std::ssize(outputs_.entries);
      outputs_.entries.push_back(port(fmt::format("output {}", outputs_.entries.size()), output,
                                      is_owner ? flags_[output.buffer] : 0,
                                      storage.kind == Buffer::Kind::Input ? storage.index : -1));
    }
    for (const auto& [value, output] : graph_.tangents()) {
      tangents_.entries.push_back(port(fmt::format("tangent of output {}", output),
                                       program_.tangents[value->index()], 0, output));
    }
    for (const Exit& gradient : graph_.exits(Exit::Kind::Gradient)) {
      const Strided& memory = program_.gradients[gradients_.entries.size()];
      const bool may_replace = memory_.replacements.contains({memory.buffer, gradient.input}) &&
                               (flags_[gradient.input] & GRAPHOPT_MUTATED_IN_BACKWARD) == 0;
      gradients_.entries.push_back(port("gradient of " + graph_.inputs()[gradient.input].label,
                                        memory, may_replace ? GRAPHOPT_MAY_REPLACE_INPUT : 0,
                                        gradient.input));
    }
  }

  void add_saved() {
    for (const int saved : memory_.saved) {
      const Buffer& buffer = program_.buffers[saved];
      const TensorType type =
          buffer.type.value_or(contiguous_type(buffer.dtype, {buffer.elements}));
      saved_.entries.push_back(tensor(saved, &type));
    }
  }

  std::string constants() {
    std::string text;
    constants_.entries.resize(used_constants_.size());
    for (const auto& [constant, index] : used_constants_) {
      constants_.entries[index] =
          fmt::format("{{constant_{}, {}}}", index, graph_.constants()[constant].bytes->size());
      text += fmt::format("alignas(64) static const char constant_{}[] = {};\n\n", index,
                          byte_literal(*graph_.constants()[constant].bytes));
    }
    return text;
  }

  // Program::bind, Program::failed_guard and Program::evaluate.
  std::string functions() {
    std::string text = bind_function();
    text += guard_function();
    return text + evaluate_function();
  }

  [[nodiscard]] FormulaWriter formula_writer() const {
    return FormulaWriter(
        [this](const Atom& symbol) { return fmt::format("s[{}]", bindings_.position_of(symbol)); });
  }

  // It need not report an overflow: `evaluate` computes each observed number again from the
  // symbols, and meets the same one.
  std::string bind_function() {
    FormulaWriter out = formula_writer();
    for (const auto& [symbol, observation, form] : bindings_.early) {
      const std::string rest = out.integer(form.rest);
      out.statement(fmt::format("s[{0}] = floor_quotient(observed[{0}] - ({1}), {2});",
                                symbols_.entries.size(), rest, out.integer(form.slope)));
      symbols_.entries.push_back(quote(to_string(symbol)));
      observations_.entries.push_back(
          fmt::format("{{{}, Observation::Of({}), {}}}", observation.input,
                      static_cast<int>(observation.of), observation.dim));
    }
    for (const LateBinding& late : bindings_.late) {
      out.statement(fmt::format("s[{}] = {};", symbols_.entries.size(),
                                std::max<int64_t>(late.symbol.bounds().min, 0)));
      symbols_.entries.push_back(quote(to_string(late.symbol)));
      late_steps_.entries.push_back(std::to_string(late.launch));
    }
    return fmt::format("static void bind(const i64* observed, i64* s) {{\n{}}}\n\n",
                       out.statements());
  }

  std::string guard_function() {
    FormulaWriter out = formula_writer();
    for (const auto& [condition, message] : bindings_.checks) {
      out.statement(fmt::format("if (stage == {} && !exact.overflowed && !({})) return {};",
                                bindings_.stage_of(condition), out.condition(condition),
                                guards_.entries.size()));
      guards_.entries.push_back(quote(message));
    }
    out.statement("return exact.overflowed ? kGuardOverflowed : -1;");
    return fmt::format("static int failed_guard(const i64* s, int stage) {{\n{}}}\n\n",
                       out.statements());
  }

  std::string evaluate_function() {
    FormulaWriter out = formula_writer();
    for (const auto& [value, index] : values_)
      out.statement(fmt::format("values[{}] = {};", index, out.integer(value)));
    for (size_t i = 0; i < reals_.size(); ++i)
      out.statement(fmt::format("reals[{}] = {};", i, out.real(reals_[i])));
    // Kernels compute their indices unchecked, which is exact if these bounds fit.
    for (const Sym& bound : index_bounds_.all) out.integer(bound);
    out.statement("return !exact.overflowed;");
    return fmt::format(
        "static bool evaluate(const i64* s, i64* values, double* reals) {{\n{}}}\n\n",
        out.statements());
  }

  const Backend& backend_;
  const Graph& graph_;
  const LoopProgram& program_;
  const MemoryPlan& memory_;
  SymbolBindings bindings_;
  std::vector<unsigned> flags_;  // by buffer
  std::array<bool, 2> is_random_{};
  Source source_;

  std::vector<KernelSource> emitted_;  // for the launches that are kernels
  size_t added_kernels_ = 0;
  Magnitudes index_bounds_;
  std::map<std::string, size_t> kernel_numbers_;
  std::map<Shape, int> places_;
  std::map<Sym, int> values_;
  std::vector<Real> reals_;
  std::map<int, int> used_constants_;
  Array inputs_{"PortEntry", "inputs"};
  Array outputs_{"PortEntry", "outputs"};
  Array tangents_{"PortEntry", "tangents"};
  Array gradients_{"PortEntry", "gradients"};
  Array saved_{"TensorEntry", "saved"};
  Array steps_{"StepEntry", "steps"};
  Array tensors_{"TensorEntry", "tensors"};
  Array allocations_{"AllocationEntry", "allocations"};
  Array constants_{"ConstantEntry", "constants"};
  Array integers_{"i64", "integers"};
  Array formulas_{"Formula", "formulas"};
  Array symbols_{"const char*", "symbols"};
  Array observations_{"Observation", "observations"};
  Array late_steps_{"int", "late_steps"};
  Array guards_{"const char*", "guards"};
  Array subprograms_{"const Program*", "subprograms"};
};

}  // namespace

Source emit_source(const Backend& backend, const Graph& graph, const LoopProgram& program,
                   const std::vector<Launch>& launches, const MemoryPlan& memory,
                   const std::vector<Source>& subgraphs) {
  return TableWriter(backend, graph, program, launches, memory).run(launches, subgraphs);
}

}  // namespace graphopt
