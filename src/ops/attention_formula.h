// Fused attention and its gradient, written out. The operands have the names that
// aten._scaled_dot_product_flash_attention_for_cpu and its backward give them.
#pragma once

#include "ops/formula.h"

namespace graphopt::ops {

// `dropout`, unless it is null, has a factor for each weight.

// The output and the logsumexp.
std::vector<Value*> attention_by_formula(const Operands& x, Value* dropout = nullptr);

// The gradients by the query, the key, the value and the scores.
std::vector<Value*> attention_gradients_by_formula(const Operands& x, Value* dropout = nullptr);

}  // namespace graphopt::ops
