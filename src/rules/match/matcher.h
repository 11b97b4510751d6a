// Finds a rule's patterns in a graph, by a search that backtracks. It first finds the tensors, and
// gathers the other arguments as checks for afterwards.
#pragma once

#include <concepts>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "rules/match/checks.h"
#include "rules/match/readings.h"

namespace graphopt::rules {

class Matcher {
 public:
  Matcher(const Rule& rule, Objection objection, bool explains);

  // A site whose first output is `root`.
  std::optional<Site> match(Value* root);
  // After a failed match, the attempt that came closest. It is kept only if the matcher explains.
  [[nodiscard]] const Miss& miss() const { return miss_; }
  // Each Miss::while_true so far.
  [[nodiscard]] const std::vector<Condition>& size_conditions() const { return size_conditions_; }

 private:
  // The rest of the search, by reference. It returns whether a site was found.
  class Then {
   public:
    template <std::invocable Callable>
    Then(const Callable& callable)  // NOLINT(google-explicit-constructor)
        : callable_(&callable),
          call_([](const void* erased) { return (*static_cast<const Callable*>(erased))(); }) {}
    bool operator()() const { return call_(callable_); }

   private:
    const void* callable_;
    bool (*call_)(const void*);
  };

  struct Pair {
    const Expr* pattern;
    Value* value;
  };

  // Runs `search`, and then takes back what it added.
  bool attempt(Then search);
  bool bind(int slot, Arg arg, Then then);
  template <class Reason>
  bool refuse(const Reason& reason);
  bool refuse_op(const Expr& pattern, const Value& value);

  bool outputs_from(size_t index);
  [[nodiscard]] std::vector<Value*> candidates(const Expr& pattern) const;
  bool finish();

  bool value(const Expr& pattern, Value* value, Then then);
  bool values(std::span<const Pair> pairs, Then then);
  bool either(const Expr& pattern, Value* value, Then then);
  bool variable(const Expr& pattern, Value* value, Then then);
  bool computed(const Expr& pattern, Value* value, Then then);
  bool op(const Expr& call, Value* value, int64_t result, Then then);
  bool arguments(const Expr& call, Node& node, bool swaps, Then then);
  bool argument(const Expr* pattern, const Arg& found, Check check, std::vector<Pair>& pairs);
  bool sum_or_product(const Expr& call, Value* value, Then then);
  bool fits_as_bias(const Expr& call, const Expr& operand, const Value& value);
  bool absent(const Expr& pattern, Then then);
  bool product(const Expr& pattern, const Product& found, int rank, Then then);
  bool reshape(const Expr& call, Value* value, Then then);
  bool flatten(const Expr& call, Value* value, Then then);
  bool permutation(const Expr& call, Value* value, Then then);
  bool cast(const Expr& call, Value* value, Then then);
  bool piece(const Expr& call, int64_t index, Value* value, Then then);

  const Rule& rule_;
  Objection objection_;
  int64_t objection_count_ = 0;
  bool explains_;
  Reader reader_;
  Site site_;
  std::vector<Check> checks_;
  int progress_ = 0;
  int steps_left_ = 0;
  std::optional<Site> found_;
  Miss miss_;
  std::vector<Condition> size_conditions_;
};

}  // namespace graphopt::rules
