#include "rules/match/pattern_forms.h"

#include <algorithm>
#include <map>

#include "support/format.h"

namespace graphopt::rules {
namespace {

using Kind = Expr::Kind;

// The dims that a permutation names, if all are literals.
std::optional<std::vector<int64_t>> literal_dims(const Expr& call) {
  std::vector<const Expr*> given;
  if (call.name == "aten.transpose") given = {call.argument(1, "dim0"), call.argument(2, "dim1")};
  if (call.name == "aten.permute") {
    const Expr* list = call.argument(1, "dims");
    if (list->kind != Kind::List) return std::nullopt;
    for (const ExprRef& dim : list->operands) given.push_back(dim.get());
  }
  std::vector<int64_t> dims;
  for (const Expr* dim : given) {
    if (!dim->literal.is<Sym>()) return std::nullopt;
    dims.push_back(dim->literal.as<Sym>().constant_term());
  }
  return dims;
}

// A linear layer ends with addmm, or with the view that gives the result its batch dims back.
bool may_end_a_product_with_addend(const Op& op) {
  return (op.traits.matrix_product && op.schema.find("beta")) ||
         (op.traits.reshape && op.schema.find("size"));
}

}  // namespace

Form form_of(const Expr& call) {
  static const std::map<std::string_view, Form> forms = {{"aten.alias", Form::Identity},
                                                         {"aten.clone", Form::Identity},
                                                         {"aten.contiguous", Form::Identity},
                                                         {"aten.with_last_size", Form::Identity},
                                                         {"aten.flatten", Form::Reshape},
                                                         {"aten.add", Form::SumOrProduct},
                                                         {"aten.mul", Form::SumOrProduct},
                                                         {"aten.matmul", Form::Matmul},
                                                         {"aten.mm", Form::Matmul},
                                                         {"aten.bmm", Form::Matmul},
                                                         {"aten.reshape", Form::Reshape},
                                                         {"aten.t", Form::Permutation},
                                                         {"aten.transpose", Form::Permutation},
                                                         {"aten.permute", Form::Permutation},
                                                         {"aten.to", Form::Cast},
                                                         {"aten.slice", Form::Piece},
                                                         {"aten.split", Form::Piece},
                                                         {"aten.chunk", Form::Piece}};
  const auto found = forms.find(call.name);
  if (found == forms.end() || (call.name == "aten.matmul" && !call.overload.empty()))
    return Form::Op;
  if (found->second == Form::Permutation && !literal_dims(call)) return Form::Op;
  const bool is_binary = call.operands.size() == 2 && call.keywords.empty();
  return found->second == Form::SumOrProduct && !is_binary ? Form::Op : found->second;
}

const Expr& subject_of(const Expr& call) { return *call.argument(0, "self"); }

std::optional<int64_t> literal_index(const Expr& item) {
  const Arg& index = item.operands[1]->literal;
  return index.is<Sym>() ? std::optional(index.as<Sym>().constant_term()) : std::nullopt;
}

std::optional<DimOrder> compose_permutations(const Expr*& pattern, int rank) {
  DimOrder order = row_major(rank);
  for (; pattern->kind == Kind::Call && form_of(*pattern) == Form::Permutation;
       pattern = &subject_of(*pattern)) {
    std::vector<int64_t> dims = literal_dims(*pattern).value();
    if (pattern->name == "aten.t") {
      if (rank > 2) return std::nullopt;
      dims = {0, -1};
    }
    for (int64_t& dim : dims) {
      if (dim < -rank || dim >= rank) return std::nullopt;
      if (dim < 0) dim += rank;
    }
    DimOrder step = row_major(rank);
    if (pattern->name != "aten.permute") {
      std::swap(step[dims[0]], step[dims[1]]);
    } else if (std::ssize(dims) == rank) {
      step.assign(dims.begin(), dims.end());
    } else {
      return std::nullopt;
    }
    for (int& dim : order) dim = step[dim];
  }
  return order;
}

bool may_be_absent(const Expr& operand, const Rule& rule) {
  if (operand.kind == Kind::Literal) return operand.literal.is_none();
  return operand.kind == Kind::Variable && rule.variables[operand.slot].is_optional &&
         operand.name != "_";
}

bool RootOps::contains(const Op& op) const {
  return families.contains(op.family()) ||
         std::ranges::any_of(kinds, [&](const auto is_of_kind) { return is_of_kind(op); });
}

RootOps root_ops(const Expr& pattern, const Rule& rule) {
  RootOps roots;
  auto& [families, kinds] = roots;
  std::vector<const Expr*> pending = {&pattern};
  std::set<const Expr*> seen;
  while (!pending.empty()) {
    const Expr& expr = *pending.back();
    pending.pop_back();
    if (!seen.insert(&expr).second) continue;
    if (expr.kind != Kind::Call) {
      for (const ExprRef& operand : expr.choices()) pending.push_back(operand.get());
      continue;
    }
    if (!expr.is_tensor) continue;
    families.insert(expr.name);
    switch (form_of(expr)) {
      case Form::Op:
        if (expr.name == "aten.sub") families.insert("aten.rsub");
        if (expr.name == "aten.div") families.insert("aten.mul");
        break;
      case Form::Cast:
        kinds.push_back([](const Op& op) { return op.traits.copy && op.schema.find("dtype"); });
        [[fallthrough]];
      case Form::Identity:
        pending.push_back(&subject_of(expr));
        break;
      case Form::SumOrProduct:
        for (const size_t i : {0, 1}) {
          if (may_be_absent(*expr.operands[i], rule)) pending.push_back(expr.operands[1 - i].get());
        }
        if (expr.name == "aten.add") kinds.push_back(may_end_a_product_with_addend);
        break;
      case Form::Matmul:
        kinds.push_back(
            [](const Op& op) { return op.traits.matrix_product && !op.schema.find("beta"); });
        [[fallthrough]];
      case Form::Reshape:
        kinds.push_back([](const Op& op) { return op.traits.reshape; });
        break;
      case Form::Permutation:
        kinds.push_back([](const Op& op) { return op.traits.permutation; });
        break;
      case Form::Piece:
        kinds.push_back([](const Op& op) { return op.traits.slices; });
        break;
    }
  }
  if (families.empty()) fail("{}: a pattern must call an op", rule.location);
  return roots;
}

}  // namespace graphopt::rules
