#include "rules/language/attention_roles.h"

#include <algorithm>
#include <array>
#include <unordered_set>

namespace graphopt::rules {
namespace {

// It bounds the search, so that a match costs the same in any graph.
constexpr size_t kMostValues = 64;

// The query, or the key, if the node multiplies those.
const Value* factor_of(const Node& node, bool wants_key) {
  const std::vector<Value*> operands = node.operands();
  if (node.op().traits.matrix_product)
    return operands.back()->type().rank() > 2 ? operands.rbegin()[wants_key ? 0 : 1] : nullptr;
  for (const char* name : wants_key ? std::array{"key", "k"} : std::array{"query", "q"}) {
    if (node.call().arg(name).is<Value*>()) return node.call().value(name);
  }
  return nullptr;
}

bool passes_on(const Node& node) {
  const Traits& traits = node.op().traits;
  constexpr std::array kOthers = {"aten.cat", "aten.index_copy", "aten.index_put",
                                  "aten.native_layer_norm"};
  return traits.view || traits.pointwise || std::ranges::count(kOthers, node.op().family()) > 0;
}

bool reaches_factor(const Value& start, bool wants_key) {
  std::vector<const Value*> found = {&start};
  std::unordered_set<const Value*> seen = {&start};
  for (size_t next = 0; next < std::min(found.size(), kMostValues); ++next) {
    for (const Node* user : found[next]->users()) {
      if (user->phase != start.phase()) continue;
      if (factor_of(*user, wants_key) == found[next]) return true;
      if (!passes_on(*user) || user->results().empty() || user->result() == nullptr) continue;
      if (seen.insert(user->result()).second) found.push_back(user->result());
    }
  }
  return false;
}

}  // namespace

bool is_query(const Value& value) { return reaches_factor(value, false); }
bool is_key(const Value& value) { return reaches_factor(value, true); }

}  // namespace graphopt::rules
