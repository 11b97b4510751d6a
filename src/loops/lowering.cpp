#include "loops/lowering.h"

#include <algorithm>
#include <unordered_map>

#include "format/optimizer.h"
#include "loops/in_place.h"
#include "loops/magnitudes.h"
#include "loops/step_phases.h"
#include "support/format.h"

namespace graphopt {
namespace {

// A value with several consumers is recomputed in each, unless it costs more than one of these. A
// buffer costs a write and a read: two streams, or about 16 instructions at 8 for each move.
constexpr int kCheapArithmetic = 16;
constexpr int kCheapStreams = 2;
// A larger expression gets a buffer, since g++'s time grows faster than a function's length.
constexpr int kMostNodes = 160;
// So does a longer chain of inlined bodies, since evaluating one recurses through all of them.
constexpr int kDeepestBody = 100;
// In bytes. NVIDIA's attention kernels load this many at a time.
constexpr int64_t kVendorAlignment = 16;

DimOrder declared_order(const Value* value) {
  const TensorType& type = value->type();
  return is_dense(type) ? memory_order(type.sizes, type.strides) : row_major(type.rank());
}

bool satisfies(const TensorType& actual, const TensorType& declared, Layout layout) {
  const auto is_unit = [&](int dim) { return actual.strides[dim] == 1 || actual.sizes[dim] == 1; };
  const int rank = actual.rank();
  switch (layout) {
    case Layout::Any:
      return true;
    case Layout::Matrix:
      return is_unit(rank - 1) || is_unit(rank - 2);
    case Layout::InnerUnit:
      return is_unit(rank - 1);
    case Layout::Contiguous:
      return is_dense(actual, row_major(rank));
    case Layout::ChannelsLast:
      return is_dense(actual, channels_last(rank));
    case Layout::Declared:
      break;
  }
  return !is_dense(declared) || same_strides(actual.sizes, actual.strides, declared.strides);
}

// The order of dims that `layout` demands, or nothing if it leaves a choice.
std::optional<DimOrder> order_for(const Value* value, Layout layout) {
  const int rank = value->type().rank();
  if (layout == Layout::ChannelsLast) return channels_last(rank);
  if (layout == Layout::Contiguous) return row_major(rank);
  if (layout == Layout::Declared) return declared_order(value);
  return std::nullopt;
}

}  // namespace

Lowering::Lowering(const Graph& graph, LoweringStyle style)
    : graph_(graph), style_(style), consumers_(graph), states_(graph.value_count()) {}

LoopProgram Lowering::run(const Graph& graph,
                          const std::function<void(Lowering&, const Node&)>& call_in_torch,
                          LoweringStyle style) {
  if (graph.has_backward || !has_optimizer(graph))
    return lower_in_order(graph, call_in_torch, style, false);
  const std::unique_ptr<Graph> pair = split_after_outputs(graph);
  LoopProgram program = lower_in_order(*pair, call_in_torch, style, true);
  std::unordered_map<const Node*, const Node*> originals;
  const std::vector<Node*> nodes = graph.nodes();
  for (size_t i = 0; const Node* node : pair->nodes()) originals[node] = nodes[i++];
  for (Step& step : program.steps) step.node = originals[step.node];
  return program;
}

LoopProgram Lowering::lower_in_order(
    const Graph& graph, const std::function<void(Lowering&, const Node&)>& call_in_torch,
    LoweringStyle style, bool is_whole_step) {
  Lowering first(graph, style);
  first.is_whole_step_ = is_whole_step;
  first.lower_graph(call_in_torch);
  // Writes to inputs must be emitted before the next node that can fail, but only lowering a node
  // shows whether it can. So a graph that has both is lowered again, with those nodes known.
  Lowering second(graph, style);
  second.fallible_nodes_ = first.found_fallible_;
  second.is_whole_step_ = is_whole_step;
  if (is_whole_step) second.last_risk_ = last_risk_in_backward(first.program_);
  const bool is_repeated = !second.fallible_nodes_.empty() || second.last_risk_ != nullptr;
  if (is_repeated) second.lower_graph(call_in_torch);
  LoopProgram& program = (is_repeated ? second : first).program_;
  update_in_place(program);
  return std::move(program);
}

void Lowering::lower_graph(const std::function<void(Lowering&, const Node&)>& call_in_torch) {
  const auto lower_phase = [&](Phase phase) {
    phase_ = phase;
    start_writes();
    for (const Node* node : graph_.nodes()) {
      if (node->phase != phase) continue;
      before_node(*node);
      const size_t first_step = program_.steps.size();
      in_context([&] { return describe(*node); }, [&] { lower(*node, call_in_torch); });
      after_node(*node, first_step);
      if (is_whole_step_ && phase == Phase::Backward) update_parameters_after(*node);
    }
    node_ = nullptr;
  };
  bind_inputs();
  plan_outputs();
  plan_gradients();
  lower_phase(Phase::Forward);
  finish_forward();
  write(pending_writes_);
  lower_phase(Phase::Backward);
  finish_gradients();
  write(pending_writes_);
}

void Lowering::lower(const Node& node,
                     const std::function<void(Lowering&, const Node&)>& call_in_torch) {
  node_ = &node;
  int depth = 0;
  for (Value* operand : node.operands()) {
    const Value* base = consumers_.base(operand);
    if (node.fuses_operands() && deserves_buffer(*base)) realize(base);
    if (state(operand).depth > kDeepestBody && !state(operand).memory) realize(operand);
    if (!state(operand).memory) depth = std::max(depth, state(operand).depth + 1);
  }
  if (node.is_opaque) {
    call_in_torch(*this, node);
  } else {
    invariant(node.op().lower != nullptr, "that the op was decomposed");
    node.op().lower(*this, node);
  }
  for (const Value* result : node.results()) {
    if (result == nullptr) continue;
    state(result).depth = depth;
    // Storing an output or a gradient at once ends its operands' lifetimes early.
    if (state(result).destination) realize(result);
    // Stored later, a value that only backward reads would take a GPU a second pass over its
    // operands.
    if (is_for_gpu() && phase_ == Phase::Forward && !node.is_view() && !node.operands().empty() &&
        consumers_.of(*result, Phase::Forward).count == 0 &&
        consumers_.of(*result, Phase::Backward).count > 0)
      realize(result);
    // If backward needs this result, and it reads an input that will be overwritten, it must be
    // stored before that write.
    if (phase_ == Phase::Forward && !node.is_view() &&
        consumers_.of(*result, Phase::Backward).count > 0 &&
        std::ranges::any_of(node.operands(), [&](Value* operand) {
          return is_being_updated(consumers_.base(operand));
        })) {
      realize(result);
    }
  }
}

bool Lowering::deserves_buffer(const Value& base) {
  const State& value = state(&base);
  if (value.memory || value.is_load) return false;
  const Consumers& consumers = consumers_.of(base, phase_);
  const bool is_saved = phase_ == Phase::Forward && consumers_.of(base, Phase::Backward).count > 0;
  if (is_saved || value.cost.nodes > kMostNodes) return true;
  if (value.cost.arithmetic == 0 && value.cost.streams == 0) return false;
  if (consumers.need_memory) return true;
  // A broadcast value would be recomputed for each repetition. A single element is the exception,
  // since kernels compute it outside their loops.
  if (consumers.broadcast && value.cost.arithmetic > 0 && base.type().numel() != 1) return true;
  return consumers.count > 1 &&
         (value.cost.arithmetic > kCheapArithmetic || value.cost.streams > kCheapStreams);
}

Expr Lowering::element(const Value* value) { return read(value, axes(value->type().sizes)); }

Expr Lowering::bounded_element(const Value* result) {
  const auto overflows_or_is_intricate = [&] {
    try {
      return has_intricate_index(element(result));
    } catch (const InputError&) {  // If it was no overflow, `element` below throws it again.
      guard_ = {};
      return true;
    }
  };
  if (overflows_or_is_intricate()) {
    for (const Value* operand : node_->operands()) {
      if (!state(operand).memory && !has_only_plain_indices(element(operand))) realize(operand);
    }
  }
  return element(result);
}

void Lowering::define(const Value* result, Body body) {
  const TensorType& type = result->type();
  State& value = state(result);
  value.body = std::move(body);
  if (type.numel() == 0) {
    place(result, declared_order(result));
    return;
  }
  const Expr sample = bounded_element(result);
  invariant(sample->dtype == type.dtype, "that a body gives its result's dtype");
  value.cost = cost_of(sample, type.sizes);
  value.is_load = sample->kind == ExprNode::Kind::Load && sample->operands.empty();
}

void Lowering::define_view(const Value* result, const Value* source,
                           std::function<Index(const Index&)> map) {
  if (result->type().numel() == 0) {
    place(result, declared_order(result));
    return;
  }
  state(result).body = [this, source, map = std::move(map)](const Index& index) {
    return read(source, map(index));
  };
  bounded_element(result);
}

void Lowering::define_as_strided(const Value* result, Value* source, bool has_explicit_offset) {
  Value* base = consumers_.base(source);
  if (base->kind() == Value::Kind::Input && has_explicit_offset) {
    program_.inputs_with_fixed_offset.push_back(base->index());
  }
  const auto& memory = state(base).memory;
  const bool is_as_declared =
      memory && same_strides(memory->type.sizes, memory->type.strides, base->type().strides);
  if (!is_as_declared && !is_dense(base->type())) {
    fail<UnsupportedError>("as_strided needs a dense tensor, not {}", base->type());
  }
  const Strided storage = is_as_declared ? *memory : operand(base, Layout::Declared);
  Strided view{storage.buffer, result->type()};
  view.type.offset = view.type.offset - base->type().offset + storage.type.offset;
  state(result).memory = std::move(view);
}

Strided Lowering::new_temporary(const TensorType& type, const std::string& name) {
  program_.buffers.push_back(
      {.dtype = type.dtype, .elements = type.numel(), .name = name, .type = type});
  return {static_cast<int>(program_.buffers.size()) - 1, type};
}

Strided Lowering::new_spanning_temporary(const TensorType& type, const std::string& name) {
  Strided memory = new_temporary(type, name);
  program_.buffers.back().elements = storage_span(type);
  program_.buffers.back().gaps = storage_span(type) - type.numel();
  return memory;
}

Strided Lowering::place(const Value* value, const DimOrder& order) {
  State& placed = state(value);
  const TensorType type = dense_type(value->type().dtype, value->type().sizes, order);
  const bool fits = placed.destination && is_dense(placed.destination->type, order);
  placed.memory = fits ? *placed.destination : new_temporary(type, value->name());
  return *placed.memory;
}

Strided Lowering::allocate(const Value* result, const DimOrder& order) {
  return place(result, order);
}

Strided Lowering::allocate(const Value* result) {
  const auto& destination = state(result).destination;
  return place(result, destination
                           ? memory_order(destination->type.sizes, destination->type.strides)
                           : declared_order(result));
}

Strided Lowering::copy_for_update(const Value* result, const Value* source) {
  TensorType type = source->type();
  if (may_overlap(type)) type = contiguous_type(type.dtype, type.sizes);
  type.offset = 0;
  State& updated = state(result);
  const auto& destination = updated.destination;
  if (destination && same_strides(type.sizes, type.strides, destination->type.strides)) {
    updated.memory = Strided{destination->buffer, type};
  } else {
    updated.memory = new_spanning_temporary(type, result->name());
  }
  updated.is_being_updated = is_being_updated(source);
  copy(source, *updated.memory);
  return *updated.memory;
}

void Lowering::realize(const Value* value, std::optional<DimOrder> order) {
  const State& realized = state(value);
  if (realized.memory) return;
  if (!order && !realized.destination) {
    order = preferred_order(element(value), value->type().sizes, declared_order(value));
  }
  const Strided destination =
      realized.destination
          ? *realized.destination
          : new_temporary(dense_type(value->type().dtype, value->type().sizes, *order),
                          value->name());
  copy(value, destination);
  state(value).memory = destination;
}

void Lowering::materialize(Value* value) {
  const Value* base = consumers_.base(value);
  if (!state(base).is_load) realize(base);
}

void Lowering::separate_from_inputs(Value* value) {
  const Value* base = consumers_.base(value);
  if (state(base).is_load && !state(base).memory &&
      program_.buffers[element(base)->id].kind == Buffer::Kind::Input)
    realize(base, declared_order(base));
}

void Lowering::copy(const Value* value, const Strided& destination) {
  if (value->type().numel() == 0) return;
  const Node* user = std::exchange(node_, value->producer() != nullptr ? value->producer() : node_);
  if (is_native(value->type().dtype)) {
    store(destination, [&](const Index& index) { return read(value, index); });
  } else if (const auto source = in_memory(value)) {
    call({Routines::Copy{.source = source, .destination = destination}});
  } else {
    fail<UnsupportedError>("this view of a tensor of {} is not supported", value->type().dtype);
  }
  node_ = user;
}

std::optional<Strided> Lowering::in_memory(const Value* value) {
  if (state(value).memory) return state(value).memory;
  return as_strided_load(element(value), value->type().sizes);
}

Strided Lowering::operand(Value* value, Layout layout) {
  const TensorType& declared = value->type();
  const auto usable = [&]() -> std::optional<Strided> {
    auto tensor = in_memory(value);
    if (!tensor || !satisfies(tensor->type, declared, layout)) return std::nullopt;
    // The stride of a dim of size 1 addresses nothing, but routines recognize layouts by strides.
    const auto order = order_for(value, layout);
    const Shape natural = order && layout != Layout::Declared
                              ? dense_strides(declared.sizes, *order)
                              : declared.strides;
    for (int dim = 0; dim < declared.rank(); ++dim) {
      if (declared.sizes[dim] == 1) tensor->type.strides[dim] = natural[dim];
    }
    if (layout == Layout::InnerUnit) tensor->type.strides.back() = 1;
    return tensor;
  };
  if (auto tensor = usable()) return *std::move(tensor);

  // Realizing the base may be enough. With the graph's strides, every view of it is strided as it
  // was in eager, and needs no copy of its own.
  const Value* base = consumers_.base(value);
  if (!state(base).memory) {
    const bool is_direct = base == value && layout != Layout::Matrix && layout != Layout::InnerUnit;
    if (is_direct || layout != Layout::ChannelsLast) {
      realize(base, is_direct ? order_for(value, layout) : declared_order(base));
      if (auto tensor = usable()) return *std::move(tensor);
    }
  }
  std::map<Layout, Strided>& copies = state(value).copies;
  if (!copies.contains(layout)) {
    const DimOrder order = order_for(value, layout).value_or(row_major(declared.rank()));
    copies[layout] =
        new_temporary(dense_type(declared.dtype, declared.sizes, order), value->name());
    copy(value, copies[layout]);
  }
  return copies[layout];
}

Strided Lowering::aligned_operand(Value* value) {
  const TensorType& declared = value->type();
  Value* base = consumers_.base(value);
  const auto is_aligned = [&](const Sym& elements) {
    return mod(elements * byte_size(declared.dtype), kVendorAlignment) == 0;
  };
  const auto starts_alike = [&](const TensorType& actual, const TensorType& eager) {
    return actual.offset == eager.offset || is_aligned(actual.offset);
  };
  if (is_dense(declared) || !is_dense(base->type())) {
    const Strided plain = operand(value, Layout::Declared);
    if (starts_alike(plain.type, declared) || !is_dense(base->type())) return plain;
  }
  // The value is a view, such as a mask whose rows eager has padded, so its base lies as declared.
  Strided storage = operand(base, Layout::Declared);
  if (!starts_alike(storage.type, base->type())) {
    storage = new_temporary(at_start(base->type()), base->name());
    copy(base, storage);
  }
  Strided view{storage.buffer, declared};
  view.type.offset = declared.offset - base->type().offset + storage.type.offset;
  return view;
}

Strided Lowering::matrix_of(const Expr& element, const Shape& sizes, Layout layout) {
  const auto loaded = as_strided_load(element, sizes);
  if (loaded && satisfies(loaded->type, loaded->type, layout)) return *loaded;
  const DimOrder order =
      layout == Layout::Matrix ? preferred_order(element, sizes, row_major(2)) : row_major(2);
  const Strided matrix = new_temporary(dense_type(element->dtype, sizes, order),
                                       node_->result()->name() + "'s weights");
  store(matrix, [&](const Index& index) { return substitute_axes(element, index); });
  return matrix;
}

bool Lowering::is_only_computed_for(Value* value, const Node& user) {
  const Value* base = consumers_.base(value);
  const Phase other = user.phase == Phase::Forward ? Phase::Backward : Phase::Forward;
  return !state(base).memory && !state(base).is_load && !state(base).destination &&
         base->type().numel() == value->type().numel() &&
         consumers_.of(*base, user.phase).count == 1 && consumers_.of(*base, other).count == 0;
}

void Lowering::call(RoutineCall call) {
  program_.steps.push_back({std::move(call), phase_, node_});
}

}  // namespace graphopt
