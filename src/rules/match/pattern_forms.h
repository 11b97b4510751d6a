// The canonical forms of a pattern's calls, which mirror the readings of a graph's values.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "rules/language/syntax.h"

namespace graphopt::rules {

enum class Form : uint8_t {
  Op,  // matched as it is written
  Identity,
  SumOrProduct,
  Matmul,
  Reshape,
  Permutation,
  Cast,
  Piece,
};

Form form_of(const Expr& call);

// A call's first argument.
const Expr& subject_of(const Expr& call);

// An item's index, if it is a literal.
std::optional<int64_t> literal_index(const Expr& item);

// Composes the permutations that `pattern` starts with, and moves it past them. Nothing if they do
// not fit the rank.
std::optional<DimOrder> compose_permutations(const Expr*& pattern, int rank);

// The ops whose results may match a pattern: some by their family, and some by their traits.
struct RootOps {
  std::set<std::string, std::less<>> families;
  std::vector<bool (*)(const Op&)> kinds;

  [[nodiscard]] bool contains(const Op& op) const;
};

RootOps root_ops(const Expr& pattern, const Rule& rule);

// Whether a sum or a product may lack this operand.
bool may_be_absent(const Expr& operand, const Rule& rule);

}  // namespace graphopt::rules
