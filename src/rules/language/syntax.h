// What a rule file says.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graphopt/rules.h"

namespace graphopt::rules {

// "norm.rules:4:1". Guards and misses are written into libraries and reports, which get passed on.
inline std::string without_folders(const std::string& location) {
  return location.substr(location.rfind('/') + 1);
}

struct Expr;
using ExprRef = std::shared_ptr<const Expr>;

// One syntax serves patterns, conditions, replacements and shapes.
struct Expr {
  enum class Kind : uint8_t {
    Literal,
    Variable,  // with an operand, it names that part of the pattern
    List,
    Star,      // its operand's elements, inside a list
    Item,      // operands[0][operands[1]]
    Property,  // of a tensor or a list: "dtype", "shape" and so on
    Logic,     // "and", "or" or "not"
    Either,
    Call,  // an op or an operator, by the name that its overloads share: "aten.add"
  };

  // The names of the kinds of Either, apart from either() itself.
  static constexpr const char* kSpellings = "spellings";  // builds the first, matches the others
  static constexpr const char* kGuarded = "guarded";      // the first, if the other clauses hold
  static constexpr const char* kUnless = "unless";  // the first, where the second does not match
  static constexpr const char* kIf = "if";  // builds the second if the first holds, or the third
  // The name of a List that is a clause: it gives its first operand the second's value.
  static constexpr const char* kWith = "with";

  Kind kind = Kind::Literal;
  std::string name;
  std::vector<ExprRef> operands;
  std::vector<std::string> keywords;  // the names of a call's last operands
  std::string overload;
  Arg literal;
  int slot = -1;           // a variable's
  bool is_tensor = false;  // or holds tensors
  bool adds_bias = false;  // it is the addition inside `linear`
  bool is_in_prelude = false;
  bool is_named_pattern = false;  // it is an output of a `pattern` block
  std::string location;
  std::string written_in;  // the function that the rule calls, if this comes from its body
  int depth = 1;
  int size = 1;

  [[nodiscard]] bool calls(std::string_view op) const { return kind == Kind::Call && name == op; }
  [[nodiscard]] bool is_either(std::string_view sort) const {
    return kind == Kind::Either && name == sort;
  }
  // What may stand in the place of an Either, or of a variable that names a part, in a pattern.
  [[nodiscard]] std::span<const ExprRef> choices() const {
    if (is_either(kGuarded) || is_either(kUnless)) return std::span(operands).first(1);
    return std::span(operands).subspan(is_either(kSpellings) ? 1 : 0);
  }
  [[nodiscard]] size_t positional_count() const { return operands.size() - keywords.size(); }
  // A call's argument, by position or by name. Null if it is not given.
  [[nodiscard]] const Expr* argument(size_t position, std::string_view keyword) const;

  // Visits this and all below it. The parts that variables name are visited once.
  void visit(const std::function<void(const Expr&)>& visitor) const;
};

struct Variable {
  enum class Kind : uint8_t { Tensor, Scalar, Integer, List, DType, Any };

  std::string name;
  Kind kind = Kind::Tensor;
  bool is_optional = false;
};

// What each variable stands for, by slot.
using Bindings = std::vector<std::optional<Arg>>;

// Any part may be left out.
struct TypeSyntax {
  ExprRef dtype;
  ExprRef sizes;
  ExprRef strides;
};

struct Annotation {
  int slot = 0;
  TypeSyntax type;
};

// One line of a declared op's shape function.
struct ShapeCase {
  std::vector<Variable> variables;  // the op's parameters come first
  std::vector<Annotation> operands;
  std::vector<TypeSyntax> results;
  std::vector<ExprRef> conditions;
};

// With several slots, the value is a list that is taken apart.
struct Assignment {
  std::vector<int> slots;
  ExprRef value;
};

struct ModuleSelector {
  std::string glob;
  bool is_class = false;
};

struct BackwardHalf {
  struct Gradient {
    int of;
    int value;
  };

  std::vector<int> tangents;  // one for each matched value
  std::vector<Assignment> steps;
  std::vector<Gradient> gradients;
};

struct OpBackward {
  std::vector<Variable> variables;  // the op's parameters come first
  std::vector<int> results;
  BackwardHalf half;
};

struct OpFormula {
  std::vector<Variable> variables;  // the op's parameters come first
  std::vector<Assignment> steps;
  ExprRef results;
};

struct Rule {
  enum class Target : uint8_t { Pattern, Module, Saved };

  std::string name;
  std::string location;
  std::vector<Variable> variables;  // the parameters come first
  std::vector<Annotation> annotations;
  std::vector<int> captures;  // the slots of the parameters

  Target target = Target::Pattern;
  std::vector<ExprRef> patterns;  // or the one call of `module` or `saved`
  bool in_forward = true;
  bool in_backward = false;
  std::vector<ModuleSelector> modules;
  std::vector<ExprRef> conditions;

  std::vector<Assignment> steps;
  std::vector<ExprRef> replacements;
  std::vector<int> packed;
  std::vector<Assignment> unpacking;  // the last one gives the value back
  std::optional<BackwardHalf> backward;
  bool recomputes = false;

  bool is_in_group = false;
  bool is_another_form = false;  // of the rule before it, whose name and counts it shares
  bool is_built_in = false;      // its replacement is known to equal its pattern
};

// What applies as one: a rule, a group of rules, or a pass.
struct Entry {
  std::string name;
  std::vector<Rule> rules;
  bool is_group = false;
  RuleSet::Pass pass;
};

struct Book {
  std::vector<Entry> entries;

  static const Book& of(const RuleSet& rules) { return *rules.book_; }
};

// Declares the file's ops in `ops`.
std::vector<Entry> parse_rules(std::string_view text, const std::string& file, OpTable& ops);

}  // namespace graphopt::rules
