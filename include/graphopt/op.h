// What an op is: its schema, traits, inference, and its decomposition or lowering.
#pragma once

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graphopt/arg.h"

namespace graphopt {

class Builder;
class Graph;
class Lowering;
class Node;
struct NativeOp;
struct Op;

/// A parameter or a result in a PyTorch schema.
struct Parameter {
  std::string name;
  std::string type;  ///< without its decorations: "Tensor", "SymInt", "Scalar" and so on
  bool is_optional = false;
  bool is_list = false;
  int list_size = 0;  ///< of `int[2]`, for which a lone integer stands
  bool is_aliased = false;
  bool is_written = false;
  bool is_keyword_only = false;
  std::optional<Arg> default_value;
};

using Keywords = std::vector<std::pair<std::string, Arg>>;

struct Schema {
  std::string text;
  std::string name;  ///< "aten.add.Tensor"
  std::vector<Parameter> parameters;
  std::vector<Parameter> results;

  /// Reads "aten::add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor".
  static Schema parse(std::string_view text);

  [[nodiscard]] std::optional<size_t> find(std::string_view parameter) const;
  /// One checked argument per parameter, with the defaults filled in.
  [[nodiscard]] std::vector<Arg> bind(std::vector<Arg> positional, Keywords keywords = {}) const;
};

/// An op with its arguments, which are looked up by the names in its schema.
class Call {
 public:
  Call(Graph& graph, const Op& op, std::span<const Arg> args)
      : graph_(&graph), op_(&op), args_(args) {}

  [[nodiscard]] Graph& graph() const { return *graph_; }
  [[nodiscard]] const Op& op() const { return *op_; }
  [[nodiscard]] std::span<const Arg> args() const { return args_; }

  /// None if the schema has no such parameter, so that overloads can share code.
  [[nodiscard]] const Arg& arg(std::string_view name) const;
  [[nodiscard]] bool has(std::string_view name) const { return !arg(name).is_none(); }
  [[nodiscard]] Value* value(std::string_view name) const { return arg(name).as<Value*>(); }
  [[nodiscard]] const TensorType& type(std::string_view name) const;
  [[nodiscard]] bool flag(std::string_view name) const;
  [[nodiscard]] Real real(std::string_view name) const { return arg(name).to_real(); }
  [[nodiscard]] const Sym& sym(std::string_view name) const { return arg(name).as<Sym>(); }
  [[nodiscard]] Shape syms(std::string_view name) const;
  /// These throw an UnsupportedError if an integer is symbolic.
  [[nodiscard]] int64_t integer(std::string_view name) const;
  [[nodiscard]] std::vector<int64_t> integers(std::string_view name) const;
  /// Dims, made non-negative and checked against `rank`.
  [[nodiscard]] int dim(std::string_view name, int rank) const;
  [[nodiscard]] std::vector<int> dims(std::string_view name, int rank) const;

  /// See Graph::require.
  void require(const Condition& condition, std::string_view what) const;

 private:
  Graph* graph_;
  const Op* op_;
  std::span<const Arg> args_;
};

/// The properties of an op that passes ask about, so that they need no lists of names.
struct Traits {
  bool view = false;       ///< the results share the first argument's storage
  bool pointwise = false;  ///< an element costs a few reads and little arithmetic, so it fuses
  bool places = false;  ///< it reads each element of an operand once, though its result is larger
  bool reduction = false;    ///< it reads its operands in a generated loop, so they fuse into it
  bool random = false;       ///< it draws random numbers, so is never merged or recomputed
  bool effectful = false;    ///< it is never merged, recomputed or removed
  bool commutative = false;  ///< in its first two arguments, when the others have their defaults
  /// Equal arguments may give other results, so it is never merged or recomputed. A custom op
  /// counts as stateful unless it is declared pure, and so does one whose tags are unknown.
  bool stateful = false;

  bool reshape = false;      ///< a view with the same elements in row-major order
  bool permutation = false;  ///< a view that only reorders the dims
  bool slices = false;       ///< a view whose results are consecutive ranges along "dim"
  bool detaches = false;     ///< a view of the whole operand, through which no gradient flows
  bool copy = false;         ///< it copies "self", perhaps to another layout, dtype or device
  /// A result with the first argument's sizes, dtype and device has that argument's elements.
  bool may_be_identity = false;
  bool inserts_dim = false;     ///< "dim" names a new dim of the result, and not one of an operand
  bool ordered_dims = false;    ///< the order of the list "dim" matters, as in a Fourier transform
  bool factory = false;         ///< it reads the type of its tensor argument, but no element
  bool matrix_product = false;  ///< of its last two tensors; with a "beta", it adds the first
  bool derivative = false;      ///< one of ATen's backward kernels
  bool upsamples = false;       ///< it resamples the dims after the first two, to "output_size"
  bool nearest_filter = false;  ///< an upsampling that picks elements unblended, or its gradient
  /// It finds elements in its operand's storage by strides of its own, as as_strided does.
  bool addresses_storage = false;
  bool collective = false;  ///< other processes take part in it
};

/// How to spell an op with more basic ATen ops, for a target that lacks it.
class Expansion {
 public:
  /// What the built results have in common with the op's own.
  enum class Fit : uint8_t {
    Elements,  ///< the compiler copies them into the op's dtype and strides where those differ
    Exact,     ///< also the strides and the aliasing
  };

  Expansion() = default;
  /// `build` returns a vector of results or the only one; an empty vector or null if it does not
  /// cover the call.
  template <std::invocable<Builder&, const Call&> Build>
  Expansion(Build build, Fit fit = Fit::Elements)  // NOLINT(google-explicit-constructor)
      : build_([build = std::move(build)](Builder& builder, const Call& call) {
          return as_results(build(builder, call));
        }),
        fit_(fit) {}

  explicit operator bool() const { return build_ != nullptr; }
  std::vector<Value*> operator()(Builder& builder, const Call& call) const {
    return build_(builder, call);
  }
  [[nodiscard]] Fit fit() const { return fit_; }

 private:
  static std::vector<Value*> as_results(std::vector<Value*> results) { return results; }
  static std::vector<Value*> as_results(Value* result) {
    return result != nullptr ? std::vector{result} : std::vector<Value*>();
  }

  std::function<std::vector<Value*>(Builder&, const Call&)> build_;
  Fit fit_ = Fit::Elements;
};

/// What is asked of a node's derivative.
struct Derivation {
  const Node& node;
  std::vector<Value*> tangents;  ///< the gradient of each result, or null where none arrives
  std::vector<bool> is_wanted;   ///< for each of Node::operands, whether it needs a gradient
};

/// Builds a gradient, or null, for each of Node::operands. It may read the node's operands and
/// results, and throws an UnsupportedError for a call that it does not cover.
using Derivative = std::function<std::vector<Value*>(Builder&, const Derivation&)>;

/// A C function that computes an op, as graphopt/kernel.h describes.
struct NativeFunction {
  std::string symbol;
  /// Absolute paths of sources, objects and shared libraries. One of them has the function.
  std::vector<std::filesystem::path> files;
  std::string prepare;         ///< the function to call once for each set of sizes, if any
  std::string device = "cpu";  ///< or "cuda"
  bool is_tvm_ffi = false;     ///< whether it has Apache TVM-FFI's convention instead
  std::string location;        ///< for messages
};

/// Names of torch.Tag values. graphopt reads "nondeterministic_seeded".
using TorchTags = std::set<std::string, std::less<>>;

struct Op {
  Schema schema;
  Traits traits;

  /// The results' types. It throws an InputError for a call that PyTorch would refuse, and an
  /// UnsupportedError for one that it does not cover.
  std::function<Types(const Call&)> infer;
  /// Whether `decompose` or `lower` covers the call, if not all. The rest is left to libtorch.
  std::function<bool(const Call&)> covers;
  /// Builds the results from simpler ops. An empty answer leaves the node to `lower`.
  std::function<std::vector<Value*>(Builder&, const Call&)> decompose;
  std::function<void(Lowering&, const Node&)> lower;
  Expansion expand;
  /// An existing value that equals the only result, or null.
  std::function<Value*(const Node&)> simplify;
  /// Known for an op that only libtorch defines, if libtorch or the graph's file has told them.
  std::optional<TorchTags> tags;
  /// Without one, an op has the derivative that libtorch's autograd has for it, if any.
  Derivative derive;

  /// A custom op runs as the first of these three that it has for a call, and otherwise through
  /// libtorch's dispatcher. Each kernel has a NativeOp::function.
  std::vector<std::shared_ptr<const NativeOp>> kernels;
  bool is_registered = false;  ///< whether the dispatcher is known to have it
  std::function<std::vector<Value*>(Builder&, const Call&)> formula;

  /// "aten.add.Tensor"
  [[nodiscard]] const std::string& name() const { return schema.name; }
  /// "aten.add", the name that its overloads share.
  [[nodiscard]] std::string_view family() const;
  /// "aten"
  [[nodiscard]] std::string_view name_space() const;
  /// "add"
  [[nodiscard]] std::string_view base_name() const;
  /// "Tensor", or "default"
  [[nodiscard]] std::string_view overload() const;
  /// Whether it is one of graphopt's own, which PyTorch does not have.
  [[nodiscard]] bool is_internal() const { return name_space() == "graphopt"; }
  /// Whether PyTorch itself defines it, rather than a user or graphopt.
  [[nodiscard]] bool is_torch_builtin() const {
    return name_space() == "aten" || name_space() == "prims";
  }

  /// Records PyTorch's tags, and sets the traits that follow from them.
  void set_tags(TorchTags known);
};

/// "mylib::pack" and "mylib.pack" are both "mylib.pack.default".
std::string canonical_op_name(std::string_view name);
/// As Op::family, for any spelling of a name: "aten::add" and "aten.add.Tensor" give "aten.add".
std::string op_family(std::string_view name);
/// The name without ".default".
std::string short_op_name(const Op& op);

/// The ops that a graph may use. Ops live as long as their table.
class OpTable {
 public:
  /// Makes the op of the given name, from its schema if one is known. Nothing if there is none.
  using Resolver =
      std::function<std::optional<Op>(const std::string& name, std::optional<Schema> schema)>;

  OpTable() = default;
  OpTable(const OpTable* parent, Resolver resolver)
      : parent_(parent), resolver_(std::move(resolver)) {}

  /// Adds an op, or redefines in place one that was added to this table.
  const Op& add(Op op);
  /// The op with this schema's name, which is added, with the tags, if there is none yet.
  const Op& declare(Schema schema, std::optional<TorchTags> tags = std::nullopt);
  /// Null unless the op is in this table or its parent.
  [[nodiscard]] const Op* find(std::string_view name) const;
  /// Also asks the resolver. Throws an InputError if the op is unknown.
  const Op& get(std::string_view name);
  /// Every overload of "aten.add", or the one op "aten.add.Tensor".
  [[nodiscard]] std::vector<const Op*> overloads(std::string_view name) const;
  /// The ops added to this table, by name.
  [[nodiscard]] const std::map<std::string, Op, std::less<>>& own() const { return ops_; }

 private:
  const OpTable* parent_ = nullptr;
  Resolver resolver_;
  std::map<std::string, Op, std::less<>> ops_;
};

/// A new table with the built-in ops, which asks libtorch about any other.
std::shared_ptr<OpTable> standard_ops();

}  // namespace graphopt
