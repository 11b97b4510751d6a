#include "graphopt/builder.h"

#include <algorithm>

#include "ir/writes.h"
#include "support/format.h"

namespace graphopt {
namespace {

// The device that a call asks for, or else that of its tensors. A 0-dim CPU tensor goes anywhere.
std::string result_device(const Call& call) {
  if (call.arg("device").is<Tag>()) return call.arg("device").as<Tag>().name;
  std::string device = "cpu";
  for (const Arg& arg : call.args()) {
    arg.for_each_value([&](const Value* value) {
      if (device == "cpu") device = value->type().device;
    });
  }
  return device;
}

}  // namespace

Types infer(const Call& call) {
  const std::vector<Parameter>& declared = call.op().schema.results;
  const bool has_own_results =
      !std::ranges::all_of(declared, &Parameter::is_written) || !writes_arguments(call.op());
  if (has_own_results && !call.op().infer) {
    fail<UnsupportedError>(
        "the types of {} cannot be inferred\n  help: declare the op and its shapes in a rule file",
        call.op().name());
  }
  Types types = has_own_results ? call.op().infer(call) : Types();
  for (size_t i = std::min(types.size(), declared.size()); i-- > 0;) {
    if (declared[i].is_written) types.erase(types.begin() + static_cast<std::ptrdiff_t>(i));
  }
  for (const Value* written : written_operands(call)) types.emplace_back(written->type());
  const std::string device = result_device(call);
  for (auto& type : types) {
    if (type) type->device = device;
  }
  return types;
}

Builder::Builder(Node& node) : Builder(node.call().graph(), &node, node.phase, node.origin) {
  for (const Value* result : node.results()) {
    if (result != nullptr && device_ == "cpu") device_ = result->type().device;
  }
}

Node* Builder::add(const Op& op, std::vector<Arg> args, Keywords keywords) {
  args = op.schema.bind(std::move(args), std::move(keywords));
  if (device_ != "cpu" && std::ranges::none_of(args, &Arg::is<Value*>)) {
    if (const auto device = op.schema.find("device"); device && args[*device].is_none())
      args[*device] = Tag{Tag::Kind::Device, device_};
  }
  const Types types = infer({*graph_, op, args});
  Node* node = graph_->insert(before_, op, std::move(args), types, phase_);
  node->origin = origin_;
  return added_.emplace_back(node);
}

Node* Builder::add_typed(const Op& op, std::vector<Arg> args, const Types& recorded) {
  Node* node = graph_->insert(before_, op, std::move(args), recorded, phase_);
  node->origin = origin_;
  node->has_recorded_types = true;
  return added_.emplace_back(node);
}

Node* Builder::add(std::string_view op, std::vector<Arg> args, Keywords keywords) {
  return add(graph_->ops().get(op), std::move(args), std::move(keywords));
}

Value* Builder::call(std::string_view op, std::vector<Arg> args, Keywords keywords) {
  return add(op, std::move(args), std::move(keywords))->result();
}

Value* Builder::copy_as(Value* value, const TensorType& type) {
  return call("graphopt.copy", {value, type.dtype, type.sizes, type.strides});
}

Value* Builder::reshape(Value* value, const Shape& sizes) {
  const TensorType& type = value->type();
  if (!view_strides(type, sizes)) value = copy_as(value, contiguous_type(type.dtype, type.sizes));
  return call("aten.view", {value, sizes});
}

std::pair<Node*, Agreement> add_recorded(Graph& graph, const Op& op, std::vector<Arg> args,
                                         const Types& recorded, Phase phase) {
  Agreement agreement = Agreement::NotInferred;
  try {
    // An op that libtorch runs is taken at its word: asking a Meta kernel would add nothing.
    if (op.lower || op.decompose || op.covers) {
      const Types inferred = infer({graph, op, args});
      if (inferred.size() != recorded.size()) {
        fail("it has {} results, but {} are recorded", inferred.size(), recorded.size());
      }
      // PyTorch's own kernels disagree on later results, such as a norm's statistics.
      const bool is_comparable = !recorded.empty() && inferred[0] && recorded[0];
      if (is_comparable && !same_example_shape(*inferred[0], *recorded[0])) {
        fail("its result is recorded as {}, but its arguments give {}", *recorded[0], *inferred[0]);
      }
      agreement = inferred == recorded ? Agreement::Equal : Agreement::Differs;
    }
  } catch (const UnsupportedError&) {
    agreement = Agreement::NotInferred;
  }
  Node* node = graph.insert(nullptr, op, std::move(args), recorded, phase);
  node->has_recorded_types = agreement != Agreement::Equal;
  return {node, agreement};
}

}  // namespace graphopt
