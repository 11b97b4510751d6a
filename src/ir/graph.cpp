#include "graphopt/graph.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "support/format.h"

namespace graphopt {
namespace {

// Nodes are numbered with gaps, so that an insertion seldom renumbers them.
constexpr uint64_t kOrderGap = uint64_t{1} << 40;
constexpr std::array kRoleNames = {"argument", "parameter", "buffer"};
constexpr std::array kTrackingNames = {"on", "off", "custom"};

template <class Enumeration, size_t Count>
Enumeration parse_one_of(const std::array<const char*, Count>& names, std::string_view name) {
  const auto* found = std::ranges::find(names, name);
  if (found == names.end()) fail("'{}' is not one of {}", name, fmt::join(names, ", "));
  return static_cast<Enumeration>(found - names.begin());
}

template <class T>
void erase_one(std::vector<T>& elements, T element) {
  const auto found = std::find(elements.rbegin(), elements.rend(), element);
  *found = elements.back();
  elements.pop_back();
}

}  // namespace

std::string to_string(Phase phase) { return phase == Phase::Forward ? "forward" : "backward"; }
std::string to_string(Input::Role role) { return kRoleNames[static_cast<size_t>(role)]; }
std::string to_string(Tracking tracking) { return kTrackingNames[static_cast<size_t>(tracking)]; }

Input::Role parse_role(std::string_view name) {
  return parse_one_of<Input::Role>(kRoleNames, name);
}

Tracking parse_tracking(std::string_view name) {
  return parse_one_of<Tracking>(kTrackingNames, name);
}

void Declarations::map_module_arguments(const std::function<Value*(Value*)>& replacement) {
  for (Module& module : modules) {
    if (!module.arguments) continue;
    Keywords kept;
    for (const auto& [name, arg] : *module.arguments) {
      bool is_whole = true;
      arg.for_each_value([&](Value* value) { is_whole = is_whole && replacement(value); });
      if (is_whole) kept.emplace_back(name, arg.map_values(replacement));
    }
    module.arguments = std::move(kept);
  }
}

Phase Value::phase() const {
  if (producer_ != nullptr) return producer_->phase;
  return kind_ == Kind::Tangent ? Phase::Backward : Phase::Forward;
}

Value* Value::base() {
  Value* value = this;
  while (value->producer_ != nullptr && value->producer_->is_view()) {
    value = value->producer_->args().front().as<Value*>();
  }
  return value;
}

Types Node::result_types() const {
  Types types;
  for (const Value* result : results_) {
    types.push_back(result != nullptr ? std::optional(result->type()) : std::nullopt);
  }
  return types;
}

std::vector<Value*> Node::operands() const {
  std::vector<Value*> values;
  values.reserve(args_.size());
  for (const Arg& arg : args_) arg.for_each_value([&](Value* value) { values.push_back(value); });
  return values;
}

bool Node::is_used() const {
  return std::ranges::any_of(results_, [](const Value* r) { return r != nullptr && r->is_used(); });
}

std::string describe(const Node& node) {
  const auto named = std::ranges::find_if(node.results(), [](Value* r) { return r != nullptr; });
  std::vector<std::string> details = {short_op_name(node.op())};
  if (node.origin.module >= 0) {
    const std::string& path = node.call().graph().modules[node.origin.module].path;
    if (!path.empty()) details.push_back(path);
  }
  if (!node.origin.source.empty()) details.push_back(node.origin.source);
  return fmt::format("{} node {}({})", node.phase,
                     named == node.results().end() ? "" : (*named)->name() + " ",
                     fmt::join(details, ", "));
}

DType parse_default_dtype(std::string_view name) {
  const std::optional<DType> dtype = parse_dtype(name);
  if (!dtype || !is_float(*dtype)) fail("'{}' cannot be the default dtype", name);
  return *dtype;
}

std::unique_ptr<Graph> Graph::clone() const {
  auto copy = std::make_unique<Graph>(ops_);
  static_cast<Declarations&>(*copy) = *this;
  copy->guards_ = guards_;
  std::vector<Value*> copies(values_.size());
  for (const Input& input : inputs_) {
    copies[input.value->id_] = copy->add_input(input.value->name_, input.value->type_, input);
  }
  for (const auto& [value, output] : tangents_) {
    copies[value->id_] = copy->add_tangent(value->name_, value->type_, output);
  }
  for (const auto& [value, bytes] : constants_) {
    copies[value->id_] =
        copy->new_value(Value::Kind::Constant, value->name_, value->type_, value->index_);
    copy->constants_.push_back({copies[value->id_], bytes});
  }
  for (const Node* node : order_) {
    std::vector<Arg> args = node->args_;
    for (Arg& arg : args) arg = arg.map_values([&](Value* value) { return copies[value->id_]; });
    Node* twin =
        copy->insert(nullptr, *node->op_, std::move(args), node->result_types(), node->phase);
    twin->origin = node->origin;
    twin->is_opaque = node->is_opaque;
    twin->has_recorded_types = node->has_recorded_types;
    for (const Value* result : node->results_) {
      if (result == nullptr) continue;
      copies[result->id_] = twin->results_[result->index_];
      copies[result->id_]->name_ = result->name_;
    }
  }
  for (Exit exit : exits_) {
    exit.value = copies[exit.value->id_];
    copy->add_exit(exit);
  }
  copy->map_module_arguments([&](Value* value) { return copies[value->id_]; });
  return copy;
}

Value* Graph::new_value(Value::Kind kind, std::string name, TensorType type, size_t index) {
  Value& value = values_.emplace_back();
  value.graph_ = this;
  value.kind_ = kind;
  value.id_ = static_cast<int>(values_.size()) - 1;
  value.index_ = static_cast<int>(index);
  value.name_ = std::move(name);
  value.type_ = std::move(type);
  return &value;
}

Value* Graph::add_input(std::string name, TensorType type, Input input) {
  if (input.label.empty()) input.label = name;
  input.value = new_value(Value::Kind::Input, std::move(name), std::move(type), inputs_.size());
  return inputs_.emplace_back(std::move(input)).value;
}

void Graph::set_weight(int input, std::shared_ptr<const std::string> storage) {
  inputs_.at(input).weight = std::move(storage);
}

void Graph::set_label(int input, std::string label) { inputs_.at(input).label = std::move(label); }

void Graph::remove_tangents() {
  for (const Tangent& tangent : tangents_)
    invariant(!tangent.value->is_used(), "that a removed tangent is unused");
  tangents_.clear();
}

void Graph::replace_exits(const std::vector<Exit>& exits) {
  for (const Exit& exit : exits_) exit.value->exits_.clear();
  exits_.clear();
  for (const Exit& exit : exits) add_exit(exit);
}

std::vector<int> Graph::remove_inputs(const std::vector<Value*>& values) {
  std::vector<int> places(inputs_.size());
  for (const Value* value : values) {
    invariant(!value->is_used(), "that a removed input is unused");
    places[value->index_] = -1;
  }
  const auto is_removed = [&](const Value* value) {
    return value->kind_ == Value::Kind::Input && places[value->index_] < 0;
  };
  map_module_arguments([&](Value* value) { return is_removed(value) ? nullptr : value; });
  std::erase_if(inputs_, [&](const Input& input) { return is_removed(input.value); });
  for (int index = 0; Input& input : inputs_) {
    places[input.value->index_] = index;
    input.value->index_ = index++;
    if (input.aliases >= 0) input.aliases = places[input.aliases];
  }
  for (Exit& exit : exits_) {
    if (exit.input >= 0) exit.input = places[exit.input];
  }
  return places;
}

Value* Graph::add_tangent(std::string name, TensorType type, int output) {
  Value* value =
      new_value(Value::Kind::Tangent, std::move(name), std::move(type), tangents_.size());
  return tangents_.emplace_back(value, output).value;
}

Value* Graph::add_constant(std::string name, TensorType type, std::string bytes) {
  const Sym size = type.bytes();
  if (!is_dense(type) || type.offset != 0 || !size.is_constant()) {
    fail("constant '{}' must have a dense type without symbols, not {}", name, type);
  }
  if (size != static_cast<int64_t>(bytes.size())) {
    fail("constant '{}' of type {} needs {} bytes, but has {}", name, type, size, bytes.size());
  }
  Value* value =
      new_value(Value::Kind::Constant, std::move(name), std::move(type), constants_.size());
  return constants_.emplace_back(value, std::make_shared<std::string>(std::move(bytes))).value;
}

void Graph::add_exit(Exit exit) {
  exit.value->exits_.push_back(static_cast<int>(exits_.size()));
  exits_.push_back(exit);
}

void Graph::set_exit_value(int exit, Value* value) {
  erase_one(exits_[exit].value->exits_, exit);
  exits_[exit].value = value;
  value->exits_.push_back(exit);
}

std::vector<Exit> Graph::exits(Exit::Kind kind) const {
  std::vector<Exit> found;
  std::ranges::copy_if(exits_, std::back_inserter(found),
                       [&](const Exit& e) { return e.kind == kind; });
  return found;
}

void Graph::require(const Condition& condition, std::string reason) {
  if (std::ranges::find(guards_, condition, &Guard::condition) != guards_.end()) return;
  if (always(condition)) return;
  if (!condition.example()) fail("{}, but {} is false", reason, condition);
  guards_.push_back({condition, std::move(reason)});
}

void Graph::link(Node& node, Node* before) {
  node.position_ = order_.insert(before != nullptr ? before->position_ : order_.end(), &node);
  const uint64_t low = node.position_ == order_.begin() ? 0 : (*std::prev(node.position_))->order_;
  node.order_ = low + (before != nullptr ? (before->order_ - low) / 64 : kOrderGap);
  if (node.order_ <= low) order_is_numbered_ = false;
}

Node* Graph::insert(Node* before, const Op& op, std::vector<Arg> args, const Types& types,
                    Phase phase) {
  constexpr size_t kMostNodes = 10'000'000;
  if (order_.size() >= kMostNodes)
    fail<UnsupportedError>("a graph may have at most {} nodes", kMostNodes);
  Node& node = node_storage_.emplace_back();
  node.graph_ = this;
  node.op_ = &op;
  node.phase = phase;
  set_args(node, std::move(args));
  // "aten.add.Tensor" names its results "add".
  const std::string name(op.base_name());
  for (const auto& type : types) {
    Value* result = nullptr;
    if (type) {
      result = new_value(Value::Kind::Result, name, *type, node.results_.size());
      result->producer_ = &node;
    }
    node.results_.push_back(result);
  }
  link(node, before);
  return &node;
}

void Graph::move(Node& node, Node* before) {
  if (&node == before) return;
  order_.erase(node.position_);
  link(node, before);
}

void Graph::drop_uses(Node& node) {
  for (Value* operand : node.operands()) erase_one(operand->users_, &node);
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): every edit goes through the
// graph.
void Graph::set_args(Node& node, std::vector<Arg> args) {
  drop_uses(node);
  node.args_ = std::move(args);
  for (Value* operand : node.operands()) operand->users_.push_back(&node);
}

void Graph::replace_uses(Value* from, Value* to) {
  if (from == to) return;
  for (Node* user : from->users_) {
    for (Arg& arg : user->args_) {
      arg = arg.map_values([&](Value* value) { return value == from ? to : value; });
    }
    to->users_.push_back(user);
  }
  from->users_.clear();
  while (!from->exits_.empty()) set_exit_value(from->exits_.back(), to);
}

void Graph::erase(Node& node) {
  invariant(!node.is_used() && !node.is_erased_, "that the node is there and unused");
  drop_uses(node);
  order_.erase(node.position_);
  node.is_erased_ = true;
}

Node* Graph::next(const Node& node) const {
  const auto after = std::next(node.position_);
  return after == order_.end() ? nullptr : *after;
}

bool Graph::precedes(const Node& a, const Node& b) {
  if (!order_is_numbered_) {
    const uint64_t gap = std::min(kOrderGap, ~uint64_t{0} / (2 * order_.size()));
    uint64_t order = 0;
    for (Node* node : order_) node->order_ = order += gap;
    order_is_numbered_ = true;
  }
  return a.order_ < b.order_;
}

std::vector<Value*> Graph::saved() const {
  std::vector<Value*> saved;
  const auto consider = [&](Value* value) {
    const auto is_backward_exit = [&](int exit) { return exits_[exit].phase == Phase::Backward; };
    if (std::ranges::find(value->users_, Phase::Backward, &Node::phase) != value->users_.end() ||
        std::ranges::any_of(value->exits_, is_backward_exit)) {
      saved.push_back(value);
    }
  };
  for (const Input& input : inputs_) consider(input.value);
  for (const Node* node : order_) {
    for (Value* result : node->results_) {
      if (result != nullptr && node->phase == Phase::Forward) consider(result);
    }
  }
  return saved;
}

std::unordered_set<const Value*> Graph::output_bases() const {
  std::unordered_set<const Value*> bases;
  for (const Exit& exit : exits_) {
    if (exit.kind == Exit::Kind::Output) bases.insert(exit.value->base());
  }
  return bases;
}

}  // namespace graphopt
