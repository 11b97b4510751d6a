// Gives expressions their values. Those that hold tensors add nodes to a graph.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "graphopt/builder.h"
#include "rules/language/syntax.h"

namespace graphopt::rules {

class Evaluator {
 public:
  explicit Evaluator(Bindings& bindings, Builder* builder = nullptr)
      : bindings_(bindings), builder_(builder) {}

  // See build_call.
  std::function<void(const Call&)> before_adding;

  Arg evaluate(const Expr& expr);
  Condition test(const Expr& expr);
  void run(const std::vector<Assignment>& steps);
  // Why `test` is false.
  std::string describe_failure(const Expr& condition);

  // What the values so far take for granted, such as that a size is even. A reason follows "needs".
  [[nodiscard]] const std::vector<Guard>& needs() const { return needs_; }
  void need(const Condition& condition, std::string what);

 private:
  // At the example sizes, which it then needs.
  bool decide(const Expr& expr);
  Arg list(const Expr& expr);
  Arg call(const Expr& expr);
  Arg arithmetic(const std::string& name, const Arg::List& operands);
  [[nodiscard]] Builder& builder() const;

  Bindings& bindings_;
  Builder* builder_;
  std::vector<Guard> needs_;
  bool is_in_sizes_ = false;
};

// Whether the op is also defined on plain numbers.
bool is_arithmetic(std::string_view name);

// Numbers compare by value, and lists by element.
Condition same(const Arg& a, const Arg& b);

// Binds those of the pattern's variables that stand alone, or in lists, to the parts of `found`.
// False if it is of another kind or length. `evaluate` and `same` do the rest of the comparison.
bool capture(const Expr& pattern, const Arg& found, const std::vector<Variable>& variables,
             Bindings& bindings);

struct Expectation {
  const Expr* pattern;
  Arg found;
  std::string what;
};

// The parts of the annotated types, each beside what its tensor has.
std::vector<Expectation> expected_types(const std::vector<Annotation>& annotations,
                                        const std::vector<Variable>& variables,
                                        const Bindings& bindings);

}  // namespace graphopt::rules
