// Lets a rule pass over most nodes without touching them, which is what a large graph costs.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "rules/language/syntax.h"

namespace graphopt::rules {

class NodeIndex {
 public:
  // Each node comes after the producers of its operands.
  void add(Node* node);
  // The value has taken another's place among its users' operands.
  void refresh_users(const Value& value);

  // Calls `visit`, from the last added to the first, for a superset of the nodes at which the
  // rule's first pattern matches. It may add nodes, which wait for the next search.
  // With `is_thorough`, it visits all that have the op that the pattern ends with.
  void search(const Rule& rule, bool is_thorough, const std::function<void(Node&)>& visit);

 private:
  // A set of families of ops, which may seem to hold more than it does.
  using Families = uint64_t;
  // Element i has the families of a node and of those up to i steps before it. The views and the
  // copies that patterns see through are not steps.
  using Ancestry = std::array<Families, 4>;

  struct OpInfo {
    uint32_t number;
    Families family;
  };

  const OpInfo& info(const Op& op);
  Families bit(std::string_view family);
  Ancestry ancestry_of(const Node& node);
  Families required(const Expr& pattern, size_t steps);

  std::vector<Node*> nodes_;
  std::vector<uint32_t> op_numbers_;
  std::vector<Ancestry> ancestries_;
  std::unordered_map<const Node*, size_t> positions_;
  std::unordered_map<const Op*, OpInfo> ops_;
  std::map<std::string, Families, std::less<>> bits_;
};

}  // namespace graphopt::rules
