// Symbolic integers, reals and conditions. All are immutable values that threads may share.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace graphopt {

/// Inclusive. The extremes of int64_t stand for no bound.
struct Interval {
  int64_t min = std::numeric_limits<int64_t>::min();
  int64_t max = std::numeric_limits<int64_t>::max();
};

struct Atom;
using AtomRef = std::shared_ptr<const Atom>;

struct Term {
  int64_t coefficient = 1;
  std::vector<AtomRef> factors;  ///< sorted; a power is a repeated factor
};

/// An integer polynomial over atoms, in a normal form: `==` compares that form, and `prove` answers
/// questions about values. Overflow throws an InputError.
class Sym {
 public:
  Sym(int64_t value = 0) : constant_(value) {}  // NOLINT(google-explicit-constructor)
  explicit Sym(AtomRef atom);
  Sym(int64_t constant, std::vector<Term> terms);

  /// A size, known by its name. `example` is its value at capture.
  static Sym symbol(std::string name, Interval bounds, int64_t example);
  /// An index in [0, extent), known by its number.
  static Sym variable(int id, Sym extent);

  [[nodiscard]] bool is_constant() const { return !terms_; }
  [[nodiscard]] int64_t constant_term() const { return constant_; }
  [[nodiscard]] std::span<const Term> terms() const;
  /// The atom that this is, if it is nothing more.
  [[nodiscard]] const Atom* atom() const;

  /// The value when each symbol has its example value, and each variable is 0.
  [[nodiscard]] int64_t example() const;
  [[nodiscard]] Interval bounds() const;
  [[nodiscard]] size_t hash() const;

  /// Visits every atom, those inside others too.
  void visit(const std::function<void(const Atom&)>& visitor) const;
  [[nodiscard]] bool contains(const Atom& atom) const;
  /// Replaces the symbols and variables for which `replacement` has a value.
  using Substitution = std::function<std::optional<Sym>(const Atom&)>;
  [[nodiscard]] Sym substitute(const Substitution& replacement) const;

  friend std::strong_ordering operator<=>(const Sym& a, const Sym& b);
  friend bool operator==(const Sym& a, const Sym& b) { return (a <=> b) == 0; }

 private:
  int64_t constant_ = 0;
  std::shared_ptr<const std::vector<Term>> terms_;
};

using Shape = std::vector<Sym>;

Sym operator+(const Sym& a, const Sym& b);
Sym operator-(const Sym& a, const Sym& b);
Sym operator-(const Sym& a);
Sym operator*(const Sym& a, const Sym& b);
Sym floordiv(const Sym& a, const Sym& b);
Sym ceildiv(const Sym& a, const Sym& b);
/// Python's remainder. It is kept as a - b*(a//b), so that quotient and remainder recombine.
Sym mod(const Sym& a, const Sym& b);
Sym min(const Sym& a, const Sym& b);
Sym max(const Sym& a, const Sym& b);
Sym product(std::span<const Sym> factors);

/// A value as slope*atom + rest.
struct Linear {
  Sym slope;
  Sym rest;
};
/// Nothing if `atom` is raised to a power. It may still occur inside other atoms of either part.
std::optional<Linear> as_linear(const Sym& value, const Atom& atom);

/// A double computed from sizes, evaluated exactly as written.
class Real {
 public:
  enum class Kind : uint8_t {
    Constant,
    Integer,
    Add,
    Subtract,
    Multiply,
    Divide,
    Power,
    Min,
    Max,
    Sqrt
  };

  Real(double value = 0) : value_(value) {}  // NOLINT(google-explicit-constructor)
  explicit Real(const Sym& integer);
  Real(Kind kind, std::vector<Real> operands);

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] bool is_constant() const { return kind_ == Kind::Constant; }
  [[nodiscard]] double example() const { return value_; }
  [[nodiscard]] const Sym& integer() const { return integer_; }
  [[nodiscard]] const std::vector<Real>& operands() const { return operands_; }

  void visit(const std::function<void(const Atom&)>& visitor) const;
  [[nodiscard]] Real substitute(const Sym::Substitution& replacement) const;

  /// Constants compare by their bits: NaN equals itself, and the two zeros differ.
  friend std::strong_ordering operator<=>(const Real& a, const Real& b);
  friend bool operator==(const Real& a, const Real& b) { return (a <=> b) == 0; }

 private:
  Kind kind_ = Kind::Constant;
  double value_ = 0;
  Sym integer_;
  std::vector<Real> operands_;
};

Real operator+(const Real& a, const Real& b);
Real operator-(const Real& a, const Real& b);
Real operator*(const Real& a, const Real& b);
Real operator/(const Real& a, const Real& b);

struct Atom {
  enum class Kind : uint8_t { Symbol, Variable, FloorDiv, Min, Max, Floor, Ceil, Trunc, Round };

  Kind kind = Kind::Symbol;
  std::string name;  ///< Symbol
  int id = 0;        ///< Variable
  Sym lhs;           ///< FloorDiv, Min, Max; a Variable's extent
  Sym rhs;           ///< FloorDiv, Min, Max
  Real real;         ///< Floor, Ceil, Trunc, Round
  Interval bounds;
  int64_t example = 0;

  friend std::strong_ordering operator<=>(const Atom& a, const Atom& b);
  friend bool operator==(const Atom& a, const Atom& b) { return (a <=> b) == 0; }
};

/// `rounding` is Floor, Ceil, Trunc or Round.
Sym to_integer(Atom::Kind rounding, const Real& value);

struct Condition {
  enum class Kind : uint8_t { Equal, NotEqual, Less, LessEqual, And, Or };

  Kind kind = Kind::And;  ///< with no parts: true
  Sym lhs;
  Sym rhs;
  std::vector<Condition> parts;

  [[nodiscard]] bool example() const;
  void visit(const std::function<void(const Atom&)>& visitor) const;
  [[nodiscard]] Condition substitute(const Sym::Substitution& replacement) const;
  friend bool operator==(const Condition&, const Condition&) = default;
};

Condition equal(Sym a, Sym b);
Condition not_equal(Sym a, Sym b);
Condition less(Sym a, Sym b);
Condition less_equal(Sym a, Sym b);
Condition operator&&(Condition a, Condition b);
Condition operator||(Condition a, Condition b);
Condition operator!(const Condition& condition);

enum class Truth : uint8_t { No, Yes, Unknown };

/// Yes and No hold for every value that the symbols' bounds allow.
Truth prove(const Condition& condition);
inline bool always(const Condition& condition) { return prove(condition) == Truth::Yes; }

/// In Python's syntax.
std::string to_string(const Sym& value);
std::string to_string(const Real& value);
std::string to_string(const Condition& condition);

}  // namespace graphopt
