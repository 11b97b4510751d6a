#include "ops/torch_ops.h"

#include <algorithm>
#include <deque>
#include <ranges>

#include "bridge/bridge.h"
#include "format/json_args.h"
#include "graphopt/builder.h"
#include "ir/dlpack_types.h"
#include "ir/subgraphs.h"
#include "ir/writes.h"
#include "libtorch/installation.h"
#include "libtorch/parts.h"
#include "loops/lowering.h"
#include "ops/collectives.h"
#include "ops/gpu_attention.h"
#include "ops/mutation.h"
#include "ops/naming_conventions.h"
#include "support/format.h"

namespace graphopt::ops {
namespace {

#define GRAPHOPT_BRIDGE(function) \
  reinterpret_cast<decltype(&(function))>(libtorch::bridge_function(#function))

// A call as bridge.h spells it, and what fills its slots.
struct TorchCall {
  std::string text;
  std::vector<Value*> tensors;
  std::vector<Sym> integers;
  std::vector<Real> reals;

  // `role` is "starts" or "finishes", for the two halves of a collective.
  explicit TorchCall(const Call& call, const char* role = nullptr,
                     const std::vector<size_t>& host_results = {}) {
    const auto slot = [](const char* kind, auto& list, const auto& value) {
      list.push_back(value);
      return Json{{kind, list.size() - 1}};
    };
    Json args = Json::array();
    for (const Arg& given : call.args()) {
      args.push_back(write_arg(given, [&](const Arg& arg) {
        if (arg.is<Value*>()) return slot("tensor", tensors, arg.as<Value*>());
        if (arg.is<Sym>() && !arg.as<Sym>().is_constant())
          return slot("int_slot", integers, arg.as<Sym>());
        if (arg.is<Real>() && !arg.as<Real>().is_constant())
          return slot("float_slot", reals, arg.as<Real>());
        return Json();
      }));
    }
    Json whole = {{"op", call.op().name()}, {"tensors", tensors.size()}, {"args", args}};
    if (!call.op().is_torch_builtin()) {
      for (const Parameter& parameter : call.op().schema.parameters)
        whole["names"].push_back(parameter.name);
    }
    if (role != nullptr) whole[role] = true;
    if (!host_results.empty()) whole["host_results"] = host_results;
    for (const size_t position : arguments_on_host(call))
      whole["host_arguments"].push_back(position);
    text = whole.dump(-1, ' ', true, Json::error_handler_t::replace);
  }

  using Prepared = std::unique_ptr<GraphoptTorchCall, void (*)(GraphoptTorchCall*)>;

  [[nodiscard]] Prepared prepare() const {
    if (!integers.empty() || !reals.empty())
      fail<UnsupportedError>("libtorch cannot work with symbolic sizes");
    return prepare_with_slots();
  }

  [[nodiscard]] Prepared prepare_with_slots() const {
    graphopt_error error{};
    GraphoptTorchCall* call = GRAPHOPT_BRIDGE(graphopt_torch_prepare)(text.c_str(), &error);
    if (call == nullptr) fail<UnsupportedError>("{}", static_cast<const char*>(error.message));
    return {call, GRAPHOPT_BRIDGE(graphopt_torch_release)};
  }
};

class TensorList {
 public:
  void add(const TensorType& type, const void* data) {
    tensors_.push_back({const_cast<void*>(data),
                        {kDLCPU, 0},
                        type.rank(),
                        to_dlpack(type.dtype),  // NOLINT(*-const-cast)
                        constants(type.sizes),
                        constants(type.strides),
                        0});
  }
  void add_unwanted() { tensors_.push_back({.ndim = -1}); }
  [[nodiscard]] const std::vector<DLTensor>& tensors() const { return tensors_; }

 private:
  int64_t* constants(const Shape& values) {
    std::vector<int64_t>& numbers = numbers_.emplace_back();
    for (const Sym& value : values) {
      if (!value.is_constant()) fail<UnsupportedError>("libtorch cannot work with symbolic sizes");
      numbers.push_back(value.constant_term());
    }
    return numbers.data();
  }

  std::deque<std::vector<int64_t>> numbers_;
  std::vector<DLTensor> tensors_;
};

Types infer_by_meta_kernel(const Call& call) {
  const auto receive = [](void* context, const DLTensor* result) {
    auto& type = static_cast<Types*>(context)->emplace_back();
    if (const auto dtype = result != nullptr ? from_dlpack(result->dtype) : std::nullopt) {
      type = {*dtype, Shape(result->shape, result->shape + result->ndim),
              Shape(result->strides, result->strides + result->ndim)};
    }
  };
  return in_context(
      [&] { return fmt::format("the types of {} cannot be inferred", call.op().name()); },
      [&] {
        const TorchCall torch_call(call);
        TensorList operands;
        for (const Value* value : torch_call.tensors) operands.add(value->type(), nullptr);
        Types types;
        graphopt_error error{};
        if (GRAPHOPT_BRIDGE(graphopt_torch_infer)(torch_call.prepare().get(),
                                                  operands.tensors().data(), nullptr, nullptr,
                                                  receive, &types, &error) != 0) {
          fail<UnsupportedError>("{}", static_cast<const char*>(error.message));
        }
        return types;
      });
}

TorchTags tags_in_torch(const std::string& name) {
  const char* names = GRAPHOPT_BRIDGE(graphopt_torch_tags)(name.c_str());
  invariant(names != nullptr, "that libtorch has tags for an op whose schema it has");
  TorchTags tags;
  for (const auto tag : std::views::split(std::string_view(names), ' '))
    tags.emplace(tag.begin(), tag.end());
  return tags;
}

// Those that the op may leave on the host, and that no generated code reads.
std::vector<size_t> results_that_may_stay_on_host(const Node& node) {
  const auto only_libtorch_reads = [](const Value& value) {
    return value.exits().empty() && std::ranges::all_of(value.users(), [](const Node* user) {
             return user->is_opaque && is_gpu_attention_backward(user->op());
           });
  };
  std::vector<size_t> places = results_on_host(node.op());
  std::erase_if(places, [&](size_t place) { return !only_libtorch_reads(*node.result(place)); });
  return places;
}

// The dispatcher has no control flow, so what is not generated cannot run at all.
[[noreturn]] void refuse_control_flow(const Node& node) {
  static_cast<void>(infer(node.call()));  // It says what is wrong with the branches, if anything.
  fail<UnsupportedError>("{} cannot be left to libtorch, or take or give a tensor of a rare dtype",
                         short_op_name(node.op()));
}

}  // namespace

bool is_registered_here(const Op& op) {
  return libtorch::is_loaded() &&
         GRAPHOPT_BRIDGE(graphopt_torch_schema)(op.name().c_str()) != nullptr;
}

bool may_keep_operands(const Op& op) {
  return !op.is_torch_builtin() && !op.lower && !op.decompose && !op.traits.collective;
}

std::optional<Op> resolve_in_torch(const std::string& name, std::optional<Schema> schema) {
  if (name.starts_with("higher_order."))
    fail<UnsupportedError>("the higher-order op {} is not supported", op_family(name));
  // An op that a file declares is made without libtorch. The file may give its tags later.
  const bool is_declared = schema.has_value();
  if (!is_declared) {
    const char* text = GRAPHOPT_BRIDGE(graphopt_torch_schema)(name.c_str());
    if (text == nullptr) return std::nullopt;
    schema = Schema::parse(text);
  }
  Op op{.schema = *std::move(schema), .traits = {.stateful = true}, .infer = infer_by_meta_kernel};
  if (!is_declared && op.is_torch_builtin()) op.set_tags(tags_in_torch(name));
  op.traits.effectful = op.schema.results.empty() && !writes_arguments(op);
  add_traits_from_name(op);
  if (op.traits.collective) define_collective(op);
  return op;
}

void lower_in_torch(Lowering& lowering, const Node& node) {
  if (is_control_flow(node.op())) refuse_control_flow(node);
  // libtorch is lent each operand's elements, but not the storage around them.
  if (node.op().traits.addresses_storage)
    fail<UnsupportedError>(
        "{} is supported only within the tensor that it is given, and cannot be kept",
        short_op_name(node.op()));
  TorchCall call(node.call(),
                 runs_until_waited_for(node) ? "starts"
                 : finishes_collective(node) ? "finishes"
                                             : nullptr,
                 results_that_may_stay_on_host(node));
  // The bridge refuses an op that changes a tensor's storage or sizes, which only it can tell.
  if (node.op().is_torch_builtin() && writes_arguments(node.op()))
    static_cast<void>(call.prepare_with_slots());
  if (may_keep_operands(node.op())) {
    const std::vector<Value*> updated = written_operands(node.call());
    for (Value* operand : call.tensors) {
      if (std::ranges::count(updated, operand) == 0) lowering.separate_from_inputs(operand);
    }
  }
  Routines::TorchCall routine{.text = call.text, .integers = call.integers, .reals = call.reals};
  std::vector<int> updates;
  const std::vector<Strided> written = place_written_operands(lowering, node);
  const bool is_attention = is_gpu_attention(node.op()) || is_gpu_attention_backward(node.op());
  for (size_t i = 0; i < node.args().size(); ++i) {
    node.args()[i].for_each_value([&](Value* value) {
      const bool is_written = node.op().schema.parameters[i].is_written;
      routine.arguments.emplace_back(is_written     ? written[updates.size()]
                                     : is_attention ? lowering.aligned_operand(value)
                                                    : lowering.operand(value, Layout::Declared));
      if (is_written) updates.push_back(routine.arguments.back()->buffer);
    });
  }
  for (const Value* result :
       std::span(node.results()).first(node.results().size() - written.size())) {
    const bool is_wanted = result != nullptr && result->is_used();
    routine.results.push_back(is_wanted ? std::optional(lowering.allocate(result)) : std::nullopt);
  }
  const std::vector<Parameter>& declared = node.op().schema.results;
  // The bridge passes over results that are integers.
  for (size_t i = is_attention ? declared.size() : 0; i-- > 0;) {
    if (declared[i].type != "Tensor")
      routine.results.erase(routine.results.begin() + static_cast<std::ptrdiff_t>(i));
  }
  // libtorch also returns the arguments that the schema names as results.
  for (size_t i = 0; i < declared.size() && i <= routine.results.size(); ++i) {
    if (declared[i].is_written)
      routine.results.emplace(routine.results.begin() + static_cast<std::ptrdiff_t>(i));
  }
  lowering.call({.description = std::move(routine),
                 .updates = std::move(updates),
                 .may_keep_operands = may_keep_operands(node.op()),
                 .only_starts = runs_until_waited_for(node)});
}

std::vector<std::string> run_in_torch(const Node& node,
                                      const std::vector<const std::string*>& operands) {
  const TorchCall call(node.call());
  TensorList list;
  for (size_t i = 0; i < operands.size(); ++i)
    list.add(call.tensors[i]->type(), operands[i]->data());
  std::vector<std::string> results(node.results().size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (node.result(i) == nullptr) {
      list.add_unwanted();
      continue;
    }
    results[i].resize(node.result(i)->type().bytes().example());
    list.add(node.result(i)->type(), results[i].data());
  }
  graphopt_error error{};
  if (GRAPHOPT_BRIDGE(graphopt_torch_run)(call.prepare().get(), list.tensors().data(),
                                          static_cast<int>(list.tensors().size()), nullptr, nullptr,
                                          &error) != 0) {
    fail<UnsupportedError>("{}", static_cast<const char*>(error.message));
  }
  return results;
}

void run_at_example_sizes(const Node& node, const std::function<DLTensor(const Value&)>& tensor) {
  const TorchCall call(node.call());
  std::vector<DLTensor> tensors;
  for (const Value* operand : call.tensors) tensors.push_back(tensor(*operand));
  for (const Value* result : node.results()) {
    // A node that nothing reads yet is on trial, and gives all of its results.
    const bool is_wanted = result != nullptr && (result->is_used() || !node.is_used());
    tensors.push_back(is_wanted ? tensor(*result) : DLTensor{.ndim = -1});
  }
  std::vector<int64_t> integers;
  std::vector<double> reals;
  std::ranges::transform(call.integers, std::back_inserter(integers), &Sym::example);
  std::ranges::transform(call.reals, std::back_inserter(reals), &Real::example);
  graphopt_error error{};
  if (GRAPHOPT_BRIDGE(graphopt_torch_run)(call.prepare_with_slots().get(), tensors.data(),
                                          static_cast<int>(tensors.size()), integers.data(),
                                          reals.data(), &error) != 0) {
    fail<UnsupportedError>("{}", static_cast<const char*>(error.message));
  }
}

}  // namespace graphopt::ops
