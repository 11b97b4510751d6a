// The joint graph: forward and backward as one SSA graph, in which a saved tensor is just a value
// that a backward node uses.
#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <string>
#include <unordered_set>
#include <vector>

#include "graphopt/op.h"

namespace graphopt {

enum class Phase : uint8_t { Forward, Backward };
std::string to_string(Phase phase);

/// One call of a module of the model.
struct Module {
  std::string path;
  std::string class_name;
  int parent = -1;
  /// In the order of the signature of `forward`, if capture recorded them. Tuples are lists.
  std::optional<Keywords> arguments;
  Keywords attributes;      ///< the plain ones, such as a norm's `eps`
  bool has_hooks = false;   ///< its nodes may be a hook's, or those of a replaced `forward`
  bool is_partial = false;  ///< the graph holds only a part of the call
};

/// How autograd would treat a node of a graph that has no backward yet.
enum class Tracking : uint8_t {
  On,
  Off,     ///< it ran under no_grad
  Custom,  ///< its gradient is not its op's, as inside an autograd.Function
};
std::string to_string(Tracking tracking);
Tracking parse_tracking(std::string_view name);

/// Where in the model a node came from.
struct Origin {
  int module = -1;
  std::string source;     ///< "model.py:41"
  int64_t sequence = -1;  ///< shared by a forward node and the nodes that differentiate it
  /// The call of torch.utils.checkpoint that the node, or the node that it differentiates, ran in.
  int checkpoint = -1;
  bool is_saved_by_policy = false;  ///< a selective checkpoint saves its results
  bool is_recomputed = false;       ///< a rule has asked that its results not be saved
  Tracking tracking = Tracking::On;
  friend bool operator==(const Origin&, const Origin&) = default;
};

/// A tensor.
class Value {
 public:
  enum class Kind : uint8_t { Input, Tangent, Constant, Result };

  [[nodiscard]] Kind kind() const { return kind_; }
  /// Unique in its graph, and below Graph::value_count.
  [[nodiscard]] int id() const { return id_; }
  /// For people. It need not be unique.
  [[nodiscard]] const std::string& name() const { return name_; }
  void set_name(std::string name) { name_ = std::move(name); }
  [[nodiscard]] const TensorType& type() const { return type_; }
  void set_type(TensorType type) { type_ = std::move(type); }

  [[nodiscard]] const Graph& graph() const { return *graph_; }
  /// Null unless this is a Result.
  [[nodiscard]] Node* producer() const { return producer_; }
  /// Its place among its producer's results, or among the graph's values of its kind.
  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] Phase phase() const;

  /// One entry per use, in no order.
  [[nodiscard]] const std::vector<Node*>& users() const { return users_; }
  /// The indices of the graph's exits that this value leaves by.
  [[nodiscard]] const std::vector<int>& exits() const { return exits_; }
  [[nodiscard]] bool is_used() const { return !users_.empty() || !exits_.empty(); }

  /// The value that this is a view of, through any number of views; or itself.
  [[nodiscard]] Value* base();

 private:
  friend class Graph;
  Kind kind_ = Kind::Result;
  int id_ = 0;
  int index_ = 0;
  std::string name_;
  TensorType type_;
  const Graph* graph_ = nullptr;
  Node* producer_ = nullptr;
  std::vector<Node*> users_;
  std::vector<int> exits_;
};

class Node {
 public:
  Phase phase = Phase::Forward;
  Origin origin;
  /// The results' types are PyTorch's record rather than inference's, which could not give them or
  /// gave them in another form. They hold only while the operands' types stay as they are.
  bool has_recorded_types = false;
  /// libtorch runs it whole, so nothing fuses with it and its results have their own storage.
  bool is_opaque = false;

  [[nodiscard]] const Op& op() const { return *op_; }
  [[nodiscard]] bool is_view() const { return op_->traits.view && !is_opaque; }
  [[nodiscard]] bool is_pointwise() const { return op_->traits.pointwise && !is_opaque; }
  /// Whether it can compute its operands' elements as it goes, instead of finding them in memory.
  [[nodiscard]] bool fuses_operands() const {
    return is_pointwise() || (op_->traits.reduction && !is_opaque);
  }
  /// One per parameter of the op's schema.
  [[nodiscard]] const std::vector<Arg>& args() const { return args_; }
  [[nodiscard]] Call call() const { return {*graph_, *op_, args_}; }
  /// Tuples and lists are flattened. An undefined tensor is null.
  [[nodiscard]] const std::vector<Value*>& results() const { return results_; }
  [[nodiscard]] Value* result(size_t index = 0) const { return results_.at(index); }
  [[nodiscard]] Types result_types() const;
  /// Each tensor among the arguments, once per use.
  [[nodiscard]] std::vector<Value*> operands() const;

  [[nodiscard]] bool is_erased() const { return is_erased_; }
  [[nodiscard]] bool is_used() const;
  /// Whether running it twice, or not at all, changes nothing but its results.
  [[nodiscard]] bool is_pure() const {
    return !draws() && !op_->traits.stateful && !op_->traits.effectful;
  }
  /// Whether it takes random numbers. ATen's attention does only with dropout.
  [[nodiscard]] bool draws() const {
    return op_->traits.random && !(op_->is_torch_builtin() && call().arg("dropout_p").is_number(0));
  }

 private:
  friend class Graph;
  Graph* graph_ = nullptr;
  const Op* op_ = nullptr;
  std::vector<Arg> args_;
  std::vector<Value*> results_;
  std::list<Node*>::iterator position_;
  uint64_t order_ = 0;
  bool is_erased_ = false;
};

/// "backward node mul_7 (aten.mul.Tensor, layers.0.attn, model.py:41)"
std::string describe(const Node& node);

struct Input {
  enum class Role : uint8_t { Argument, Parameter, Buffer };

  Value* value = nullptr;
  std::string label;  ///< what callers call it
  Role role = Role::Argument;
  std::optional<Sym> integer;  ///< set for an integer input, whose value is a 0-dim i64 tensor
  int aliases = -1;            ///< an earlier input that shares its storage
  /// The storage of a parameter or buffer whose value came with the model's file.
  std::shared_ptr<const std::string> weight;
};
std::string to_string(Input::Role role);
Input::Role parse_role(std::string_view name);

struct Tangent {
  Value* value = nullptr;
  int output = 0;
};

struct Constant {
  Value* value = nullptr;
  std::shared_ptr<const std::string> bytes;
};

/// A way by which a value leaves the graph.
struct Exit {
  enum class Kind : uint8_t { Output, Gradient, Mutation };

  Kind kind = Kind::Output;
  Phase phase = Phase::Forward;
  Value* value = nullptr;
  /// The input that it is the gradient of, or is written to; or that an output is a view of.
  int input = -1;
};

struct Guard {
  Condition condition;
  std::string reason;
};

/// Throws an InputError unless PyTorch allows the dtype as its default.
DType parse_default_dtype(std::string_view name);

/// What a graph says about itself.
struct Declarations {
  std::vector<Sym> symbols;
  std::vector<Module> modules;
  bool has_backward = false;
  DType default_dtype = DType::F32;  ///< torch.get_default_dtype() at capture
  std::vector<std::string> keep;     ///< ops that must not be decomposed
  std::string metadata;              ///< JSON that is passed through, or empty
  std::string weights_id;            ///< ties a graph's file to that of its stored weights, if any
  std::string opset;                 ///< as --opset names it, once the graph has been optimized

  /// Replaces the tensors among the modules' arguments, and drops an argument that gets a null.
  void map_module_arguments(const std::function<Value*(Value*)>& replacement);
};

/// Nodes stand in one order in which each follows its operands' producers; the phases may
/// interleave. Nodes and values keep their addresses, after they are erased too.
class Graph : public Declarations {
 public:
  explicit Graph(std::shared_ptr<OpTable> ops) : ops_(std::move(ops)) {}
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  [[nodiscard]] OpTable& ops() const { return *ops_; }
  /// For another graph with the same ops.
  [[nodiscard]] const std::shared_ptr<OpTable>& shared_ops() const { return ops_; }
  /// A deep copy that shares the op table.
  [[nodiscard]] std::unique_ptr<Graph> clone() const;

  /// `input.value` is ignored.
  Value* add_input(std::string name, TensorType type, Input input = {});
  void set_weight(int input, std::shared_ptr<const std::string> storage);
  void set_label(int input, std::string label);
  /// They must be unused, and alias nothing. Returns each former input's new index, or -1.
  std::vector<int> remove_inputs(const std::vector<Value*>& values);
  Value* add_tangent(std::string name, TensorType type, int output);
  Value* add_constant(std::string name, TensorType type, std::string bytes);
  /// They must be unused.
  void remove_tangents();
  void add_exit(Exit exit);
  void replace_exits(const std::vector<Exit>& exits);
  void set_exit_value(int exit, Value* value);
  [[nodiscard]] const std::vector<Input>& inputs() const { return inputs_; }
  [[nodiscard]] const std::vector<Tangent>& tangents() const { return tangents_; }
  [[nodiscard]] const std::vector<Constant>& constants() const { return constants_; }
  [[nodiscard]] const std::vector<Exit>& exits() const { return exits_; }
  [[nodiscard]] std::vector<Exit> exits(Exit::Kind kind) const;

  /// Does nothing if the condition is proved, throws an InputError if the example sizes break it,
  /// and otherwise has it checked at run time.
  void require(const Condition& condition, std::string reason);
  [[nodiscard]] const std::vector<Guard>& guards() const { return guards_; }
  /// Forgets all but the first `count` guards, for a rewrite that is taken back.
  void truncate_guards(size_t count) { guards_.resize(count); }

  /// Adds a node before another, or with null at the end. `args` are bound to the schema already.
  /// Builder, which infers the types, is the usual way.
  Node* insert(Node* before, const Op& op, std::vector<Arg> args, const Types& types, Phase phase);
  void move(Node& node, Node* before);
  void set_args(Node& node, std::vector<Arg> args);
  /// In every node and exit.
  void replace_uses(Value* from, Value* to);
  /// Its results must be unused.
  void erase(Node& node);

  /// A snapshot, so the graph may be edited while it is walked.
  [[nodiscard]] std::vector<Node*> nodes() const { return {order_.begin(), order_.end()}; }
  [[nodiscard]] size_t node_count() const { return order_.size(); }
  /// Null after the last.
  [[nodiscard]] Node* next(const Node& node) const;
  [[nodiscard]] bool precedes(const Node& a, const Node& b);
  [[nodiscard]] size_t value_count() const { return values_.size(); }

  /// The forward values that backward uses, in order of definition. Constants do not count.
  [[nodiscard]] std::vector<Value*> saved() const;
  /// The values whose storage outputs use. Replacing one by another value changes what aliases.
  [[nodiscard]] std::unordered_set<const Value*> output_bases() const;

 private:
  Value* new_value(Value::Kind kind, std::string name, TensorType type, size_t index);
  void link(Node& node, Node* before);
  static void drop_uses(Node& node);

  std::shared_ptr<OpTable> ops_;
  std::deque<Value> values_;
  std::deque<Node> node_storage_;
  std::list<Node*> order_;
  bool order_is_numbered_ = true;
  std::vector<Input> inputs_;
  std::vector<Tangent> tangents_;
  std::vector<Constant> constants_;
  std::vector<Exit> exits_;
  std::vector<Guard> guards_;
};

}  // namespace graphopt
