#include "rules/language/syntax.h"

#include <algorithm>
#include <unordered_set>

namespace graphopt::rules {

const Expr* Expr::argument(size_t position, std::string_view keyword) const {
  if (position < positional_count()) return operands[position].get();
  const auto found = std::ranges::find(keywords, keyword);
  if (found == keywords.end()) return nullptr;
  return operands[positional_count() + (found - keywords.begin())].get();
}

void Expr::visit(const std::function<void(const Expr&)>& visitor) const {
  std::unordered_set<const Expr*> seen;
  std::vector<const Expr*> pending = {this};
  while (!pending.empty()) {
    const Expr* expr = pending.back();
    pending.pop_back();
    if (!seen.insert(expr).second) continue;
    visitor(*expr);
    for (const ExprRef& operand : expr->operands) pending.push_back(operand.get());
  }
}

}  // namespace graphopt::rules
