// The second half of a match: with the tensors found, the other arguments, the annotated types and
// the conditions are compared.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "rules/match/site.h"

namespace graphopt::rules {

struct Check {
  enum class Kind : uint8_t {
    Exact,
    Number,  // as Exact, but 2 is not 2.0, because that decides the result's dtype
    Dims,    // of a tensor whose rank is `extent`
    DimSet,  // the same, in any order
    Sizes,   // where -1 stands for what is there
    Start,   // of a slice of a dim whose size is `extent`
    End,
    Split,  // the lengths of a split of that dim, whose piece `index` is [found[0], found[1])
    Chunks,
    Clause,  // of a named pattern: a condition, or a `with`
  };

  const Node* node;  // null for an input
  std::string_view parameter;
  const Expr* pattern;  // if null, `fallback` is expected
  Arg found;
  Kind kind = Kind::Exact;
  Sym extent;
  Arg fallback;
  int64_t index = 0;
  std::string_view owner = "an input";  // for messages, without a node
  Arg::List as_written;  // the sizes that a reshape was given, which may be spelled in another way
};

// Completes the site's bindings and guards. On a miss, the reason is empty unless `explains`.
std::optional<Miss> complete(Site& site, const std::vector<Check>& checks, bool explains);

}  // namespace graphopt::rules
