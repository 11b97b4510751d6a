// Turns a graph into a LoopProgram. Ops describe their results through this class.
//
// A pointwise result or a view is a Body, a function from an index to an expression, which its
// consumers inline. To "realize" a value is to give it a buffer and store it there. Lowering
// chooses that buffer's strides, unless the caller will see them. A value's "base" is the value
// that it is a view of, or else itself.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <unordered_set>
#include <vector>

#include "graphopt/graph.h"
#include "ir/consumers.h"
#include "loops/access.h"
#include "loops/loop_program.h"

namespace graphopt {

using Index = std::vector<Sym>;
using Body = std::function<Expr(const Index&)>;

// What a routine asks of an operand's strides.
enum class Layout : uint8_t {
  Any,
  Matrix,     // one of the last two strides is 1
  InnerUnit,  // the last stride is 1
  Contiguous,
  ChannelsLast,  // and dense
  Declared,      // the strides that the graph declares, if those are dense
};

inline TensorType at_start(TensorType type) {
  type.offset = 0;
  return type;
}

inline TensorType densified(const TensorType& type) {
  return is_dense(type) ? at_start(type) : contiguous_type(type.dtype, type.sizes);
}

class Lowering {
 public:
  // `call_in_torch` lowers the opaque nodes, which fall back to libtorch.
  static LoopProgram run(const Graph& graph,
                         const std::function<void(Lowering&, const Node&)>& call_in_torch,
                         LoweringStyle style = {});

  [[nodiscard]] bool is_for_gpu() const { return style_.is_for_gpu; }

  // For use inside a Body.

  Expr read(const Value* value, const Index& index);
  // `index` has the rank of `sizes`, to which the tensor or number broadcasts.
  Expr read_broadcast(const Arg& operand, const Shape& sizes, const Index& index);
  Expr index_value(const Sym& index);
  Expr holds(const Condition& condition);
  // Evaluates `inside` so that it touches no memory and fails no check where `condition` is false.
  Expr guarded(const Condition& condition, const std::function<Expr()>& inside,
               const Expr& otherwise);
  // Turns a value from the data into an index. The kernel fails unless it is in [0, size). With
  // `wraps`, [-size, 0) is accepted too, and counts from the end.
  Sym checked_index(const Expr& value, const Sym& size, bool wraps, std::string message);
  // Gives `value`. The kernel fails with `message` where `condition` is false.
  Expr required(const Expr& value, const Expr& condition, std::string message);
  Expr random(int stream, const Sym& counter);
  int new_random_stream() { return random_streams_++; }

  // Ways to define a result.

  void define(const Value* result, Body body);
  void define_view(const Value* result, const Value* source,
                   std::function<Index(const Index&)> map);
  // A view given by its type's strides and offset into the storage of `source`.
  void define_as_strided(const Value* result, Value* source, bool has_explicit_offset);
  // `body` ranges over `sizes`, and gives the dtype to accumulate in. The result may or may not
  // keep the reduced dims.
  void reduce(const Value* result, const Shape& sizes, const std::vector<int>& dims,
              Combiner combiner, const Body& body);
  void scan(const Value* result, int dim, Combiner combiner, const Body& body);

  struct Scatter {
    Shape sizes;                      // of the loop
    std::vector<int> colliding_dims;  // the loop's dims along which a position may repeat
    std::function<Index(const Index&)> position;
    Body value;
    std::optional<Combiner> combiner;
    // Whether eager sums half types in f32 on the CPU, and rounds at the end. On a GPU all are.
    bool rounds_once = false;
  };
  // The result starts as a copy of `initial`, or as zeros if that is null.
  void scatter(const Value* result, const Value* initial, const Scatter& scatter);

  // For routines.

  // Gives the value's base a buffer, for an op that reads each element many times.
  void materialize(Value* value);
  // If the value's base merely reads an input, gives it a buffer of its own. This is for an op that
  // may keep a reference to its operand.
  void separate_from_inputs(Value* value);
  // The value in memory that satisfies `layout`, which may take a copy.
  Strided operand(Value* value, Layout layout);
  // As Layout::Declared, for a vendor's kernel that needs its rows as aligned as eager has them.
  Strided aligned_operand(Value* value);
  // A matrix whose element is written in axes(sizes), for Layout::Matrix or Layout::Contiguous.
  Strided matrix_of(const Expr& element, const Shape& sizes, Layout layout);
  // Whether the value has no memory, nor needs any but for `user`.
  bool is_only_computed_for(Value* value, const Node& user);
  Strided allocate(const Value* result, const DimOrder& order);
  // In the graph's order of dims.
  Strided allocate(const Value* result);
  void store(const Strided& destination, const Body& body);
  void call(RoutineCall call);
  // Returns the number by which a routine finds the graph's program.
  int add_subgraph(Subgraph graph) {
    program_.subgraphs.push_back(std::move(graph));
    return static_cast<int>(program_.subgraphs.size()) - 1;
  }

  // For ops that update part of a tensor. in_place.h later removes the copy where it can.

  // Gives `result` memory that holds `source`, with the same strides unless its elements overlap.
  Strided copy_for_update(const Value* result, const Value* source);
  void set_memory(const Value* result, Strided memory) { state(result).memory = std::move(memory); }
  [[nodiscard]] bool has_memory(const Value* value) const {
    return states_[value->id()].memory.has_value();
  }
  // Whether the value is an input that will be overwritten, or an update of one.
  [[nodiscard]] bool is_being_updated(const Value* value) const {
    return states_[value->id()].is_being_updated;
  }

 private:
  struct State {
    Body body;
    std::optional<Strided> memory;
    std::optional<Strided> destination;  // the output or gradient in which it has to end up
    ElementCost cost;
    int depth = 0;         // how deeply `body` calls other bodies
    bool is_load = false;  // whether `body` is a single load, with no arithmetic
    bool is_being_updated = false;
    bool is_lowered = false;
    std::map<Layout, Strided> copies;  // made for routines that need other strides
    // The last read, so that an operand used twice is one subexpression.
    std::tuple<size_t, Index, Condition> last_read;
    Expr last_element;
  };

  Lowering(const Graph& graph, LoweringStyle style);
  State& state(const Value* value) { return states_[value->id()]; }

  // lowering.cpp: the walk over the graph, and what gets a buffer
  static LoopProgram lower_in_order(
      const Graph& graph, const std::function<void(Lowering&, const Node&)>& call_in_torch,
      LoweringStyle style, bool is_whole_step);
  void lower_graph(const std::function<void(Lowering&, const Node&)>& call_in_torch);
  void lower(const Node& node, const std::function<void(Lowering&, const Node&)>& call_in_torch);
  bool deserves_buffer(const Value& base);
  void realize(const Value* value, std::optional<DimOrder> order = std::nullopt);
  Expr element(const Value* value);
  // As `element`. If the indices would be too intricate, it first realizes the node's operands.
  Expr bounded_element(const Value* result);
  Strided new_temporary(const TensorType& type, const std::string& name);
  // Large enough for the type's strides, including any gaps that they leave.
  Strided new_spanning_temporary(const TensorType& type, const std::string& name);
  Strided place(const Value* value, const DimOrder& order);
  void copy(const Value* value, const Strided& destination);
  std::optional<Strided> in_memory(const Value* value);

  // lowering_boundary.cpp: what enters and leaves
  void bind_inputs();
  std::optional<Strided> as_view_of_input(const Exit& output);
  void plan_outputs();
  void plan_gradients();
  void finish_forward();
  void finish_gradients();
  Strided new_result(Buffer::Kind kind, size_t index, const TensorType& type,
                     const std::string& name);
  [[nodiscard]] bool is_mutated(int buffer) const;

  // lowering_writes.cpp: the writes to inputs
  void start_writes();
  void before_node(const Node& node);
  void after_node(const Node& node, size_t first_step);
  void update_parameters_after(const Node& node);
  void write_what_is_ready();
  void write(const std::vector<Exit>& mutations);
  bool is_lowered(const Value* value);
  [[nodiscard]] Strided input_memory(int input) const;

  // lowering_loops.cpp: expressions and loop nests
  Expr load(const Strided& tensor, const Index& index);
  Expr with_binds(ExprNode node);
  // `order` lists the dims from the outermost loop to the innermost.
  void emit(Computation computation, const Shape& sizes, const DimOrder& order, size_t split,
            const Body& value, const Body& target);
  Strided reduce_into(const Value* result, const Shape& sizes, const std::vector<int>& dims,
                      const DimOrder& order, Combiner combiner, const Body& body);

  const Graph& graph_;
  LoweringStyle style_;
  ConsumerAnalysis consumers_;
  LoopProgram program_;
  std::vector<State> states_;
  const Node* node_ = nullptr;
  Phase phase_ = Phase::Forward;
  std::vector<Exit> pending_writes_;
  // The nodes that can fail while a write to an input is pending. The first lowering of a graph
  // collects them in `found_fallible_`, and the second gets them as `fallible_nodes_`.
  std::unordered_set<const Node*> fallible_nodes_, found_fallible_;
  Condition guard_;
  std::vector<Expr> binds_;  // by variable, from kFirstBoundVariable
  int random_streams_ = 0;
  bool is_whole_step_ = false;
  const Node* last_risk_ = nullptr;  // A whole step updates nothing until this node has run.
};

}  // namespace graphopt
