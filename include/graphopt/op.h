// What an op is: its schema, traits, inference, and its decomposition or lowering.
#pragma once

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

struct Traits {
  bool view = false;       ///< the results share the first argument's storage
  bool pointwise = false;  ///< an element costs a few reads and little arithmetic, so it fuses
  bool places = false;  ///< it reads each element of an operand once, though its result is larger
  bool reduction = false;    ///< it reads its operands in a generated loop, so they fuse into it
  bool random = false;       ///< never merged, reordered or recomputed
  bool effectful = false;    ///< the same, and never removed
  bool commutative = false;  ///< in its first two arguments, when the others have their defaults
};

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
  /// The only result from more basic ATen ops, for a target that lacks this one; or null.
  std::function<Value*(Builder&, const Call&)> expand;
  /// An existing value that equals the only result, or null.
  std::function<Value*(const Node&)> simplify;

  [[nodiscard]] const std::string& name() const { return schema.name; }
};

/// "mylib::pack" and "mylib.pack" are both "mylib.pack.default".
std::string canonical_op_name(std::string_view name);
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
  /// The op with this schema's name, which is added if there is none yet.
  const Op& declare(Schema schema);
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
