// The scalar expressions that loop bodies are made of.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "graphopt/sym.h"
#include "graphopt/type.h"

namespace graphopt {

// A function of scalars of one dtype, with eager's behaviour at NaN, zero and overflow.
enum class Primitive : uint8_t {
  Add,
  Subtract,
  Multiply,
  Divide,
  And,
  Or,
  Xor,
  Negate,
  Not,
  Equal,
  NotEqual,
  Less,
  LessEqual,
  Select,
  Min,
  Max,
  Abs,
  Copysign,
  ShiftLeft,
  ShiftRight,
  TruncDivide,
  FloorDivide,
  Remainder,
  Fmod,
  Pow,
  Floor,
  Ceil,
  Trunc,
  Round,
  Sqrt,
  Exp,
  Expm1,
  Log,
  Log1p,
  Tanh,
  Erf,
  Sin,
  Cos,
  Tan,
  Asin,
  Acos,
  Atan,
  Atan2,
  Sinh,
  Cosh,
  Asinh,
  Acosh,
  Atanh,
  Erfc,
  Draw,  // see draw()
  QuickDraw,
};

struct PrimitiveInfo {
  const char* name;
  int cost;  // in simple vector instructions, roughly
};
const PrimitiveInfo& info(Primitive primitive);

struct ExprNode;

// An immutable expression; or null, for an optional operand that is absent.
class Expr {
 public:
  Expr() = default;
  explicit Expr(ExprNode node);

  explicit operator bool() const { return node_ != nullptr; }
  const ExprNode* operator->() const { return node_.get(); }
  [[nodiscard]] const ExprNode* get() const { return node_.get(); }

 private:
  std::shared_ptr<const ExprNode> node_;
};

struct ExprNode {
  enum class Kind : uint8_t {
    Integer,  // the value of `index`, which may hold loop variables
    Real,     // the value of `real`
    Holds,    // whether `guard` holds
    Load,     // buffer `id` at `index`, or zero unless `guard` holds
    Bind,     // gives variable `id` the value of operand 0, failing unless it is below operand 1
    Require,  // operand 0, failing unless operand 1 is true
    Random,   // uniform in [0, 1): number `index` of stream `id`
    Cast,     // to `dtype`. Half types are held in f32, so a cast to one only rounds.
    Apply,    // `primitive`
  };

  Kind kind;
  DType dtype;
  // The operands of an Integer, Holds, Load or Random are the Bind nodes of the bound variables in
  // its index and guard. A draw has its key first, and then the same.
  std::vector<Expr> operands;
  Primitive primitive = Primitive::Add;
  int id = 0;
  Sym index;
  Real real;
  Condition guard;      // Bind and Require fail only where it holds
  std::string message;  // of that failure
  bool wraps = false;   // whether Bind counts negative values from the end
};

// Variables from this number on are bound variables, whose values a Bind takes from the data. Those
// below are loop axes, of which no nest comes near to having this many.
inline constexpr int kFirstBoundVariable = 1 << 10;

inline bool is_draw(const ExprNode& node) {
  return node.primitive == Primitive::Draw || node.primitive == Primitive::QuickDraw;
}

// The dtype that arithmetic on `dtype` is done in.
inline DType compute_dtype(DType dtype) { return is_narrow(dtype) ? DType::F32 : dtype; }

Expr constant(const Real& value, DType dtype);
// `value` holds no bound variable.
Expr integer(const Sym& value, DType dtype = DType::I64);
Expr cast(const Expr& value, DType dtype);
Expr apply(Primitive primitive, std::vector<Expr> operands);
Expr select(const Expr& condition, const Expr& if_true, const Expr& if_false);
// An f32 in [0, 1) with 24 bits, which depends only on an i64 key and on `position`, an Integer
// node. `generator` is Draw, for Threefry, or QuickDraw, for dropout's cheaper hash. The position
// becomes the node's index: as an operand, its 64-bit lanes would halve a kernel's vector width.
Expr draw(Primitive generator, const Expr& key, const Expr& position);

// An operand of the operators below: a bare number takes the other operand's dtype.
class ExprOperand {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  ExprOperand(Expr expr) : expr_(std::move(expr)) {}
  ExprOperand(double number) : number_(number) {}
  // NOLINTEND(google-explicit-constructor)
  [[nodiscard]] Expr like(const ExprOperand& other) const {
    return expr_ ? expr_ : constant(number_, other.expr_->dtype);
  }

 private:
  Expr expr_;
  double number_ = 0;
};

Expr binary(Primitive primitive, const ExprOperand& a, const ExprOperand& b);
Expr choose(const Expr& condition, const ExprOperand& if_true, const ExprOperand& if_false);

// NOLINTBEGIN(bugprone-macro-parentheses)
#define GRAPHOPT_EXPR_OPERATOR(op, primitive, first, second)                                    \
  inline Expr operator op(const Expr& a, const Expr& b) {                                       \
    return binary(primitive, first, second);                                                    \
  }                                                                                             \
  inline Expr operator op(const Expr& a, double b) { return binary(primitive, first, second); } \
  inline Expr operator op(double a, const Expr& b) { return binary(primitive, first, second); }
GRAPHOPT_EXPR_OPERATOR(+, Primitive::Add, a, b)
GRAPHOPT_EXPR_OPERATOR(-, Primitive::Subtract, a, b)
GRAPHOPT_EXPR_OPERATOR(*, Primitive::Multiply, a, b)
GRAPHOPT_EXPR_OPERATOR(/, Primitive::Divide, a, b)
GRAPHOPT_EXPR_OPERATOR(&, Primitive::And, a, b)
GRAPHOPT_EXPR_OPERATOR(|, Primitive::Or, a, b)
GRAPHOPT_EXPR_OPERATOR(==, Primitive::Equal, a, b)
GRAPHOPT_EXPR_OPERATOR(!=, Primitive::NotEqual, a, b)
GRAPHOPT_EXPR_OPERATOR(<, Primitive::Less, a, b)
GRAPHOPT_EXPR_OPERATOR(<=, Primitive::LessEqual, a, b)
GRAPHOPT_EXPR_OPERATOR(>, Primitive::Less, b, a)
GRAPHOPT_EXPR_OPERATOR(>=, Primitive::LessEqual, b, a)
#undef GRAPHOPT_EXPR_OPERATOR
// NOLINTEND(bugprone-macro-parentheses)

inline Expr operator-(const Expr& a) { return apply(Primitive::Negate, {a}); }
inline Expr operator~(const Expr& a) { return apply(Primitive::Not, {a}); }
inline Expr abs(const Expr& a) { return apply(Primitive::Abs, {a}); }
inline Expr sqrt(const Expr& a) { return apply(Primitive::Sqrt, {a}); }
inline Expr exp(const Expr& a) { return apply(Primitive::Exp, {a}); }
inline Expr log(const Expr& a) { return apply(Primitive::Log, {a}); }
inline Expr tanh(const Expr& a) { return apply(Primitive::Tanh, {a}); }
inline Expr is_nan(const Expr& a) { return binary(Primitive::NotEqual, a, a); }

// The condition without the parts that can be decided. If all of it can, the result is an And with
// no parts, which is true, or an Or with none, which is false.
Condition simplified(const Condition& condition);
inline bool is_true(const Condition& c) {
  return c.kind == Condition::Kind::And && c.parts.empty();
}
inline bool is_false(const Condition& c) {
  return c.kind == Condition::Kind::Or && c.parts.empty();
}

// Makes a node, or something simpler with the same value.
Expr make_expr(ExprNode node);

// Visits each node once, operands first.
void for_each_node(const Expr& root, const std::function<void(const ExprNode&)>& visitor);
// Visits each integer expression in a node itself. A comparison is visited as a difference.
void for_each_sym(const ExprNode& node, const std::function<void(const Sym&)>& visitor);

bool has_variables(const Sym& value);

// Rebuilds an expression, with `edit` applied to a copy of each node.
Expr rewrite(const Expr& root, const std::function<void(ExprNode&)>& edit);
// Replaces loop variable i by axes[i], and simplifies.
Sym substitute_axes(const Sym& value, const std::vector<Sym>& axes);
Expr substitute_axes(const Expr& root, const std::vector<Sym>& axes);

}  // namespace graphopt
