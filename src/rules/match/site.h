#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "rules/language/syntax.h"

namespace graphopt::rules {

enum class BackwardPlan : uint8_t {
  None,     // no gradient passes through the site
  Own,      // the rule's `backward` lines
  Derived,  // the replacement's derivative
  Kept,     // the model's backward
};

// One place in a graph where a rule applies.
struct Site {
  const Rule* rule = nullptr;
  Bindings bindings;
  std::vector<Value*> outputs;
  std::vector<Node*> nodes;  // all that the match covers, each once
  // Values that stand for the same as a captured one, such as a second cast; with its slot.
  std::vector<std::pair<int, Value*>> twins;
  std::vector<Guard> guards;
  BackwardPlan backward = BackwardPlan::None;
  // Of the outputs and then the inputs, before any rule of its group has changed them.
  std::vector<TensorType> matched_types;

  // The captured tensors and their twins.
  [[nodiscard]] std::vector<std::pair<int, Value*>> inputs() const {
    std::vector<std::pair<int, Value*>> inputs;
    for (const int slot : rule->captures) {
      if (bindings[slot])
        bindings[slot]->for_each_value([&](Value* value) { inputs.emplace_back(slot, value); });
    }
    inputs.insert(inputs.end(), twins.begin(), twins.end());
    return inputs;
  }
};

// Why a site that fits its rule cannot be rewritten, or nothing. It plans the site's backward.
using Objection = std::function<std::string(Site&)>;

// Why a rule did not apply at a node.
struct Miss {
  int progress = -1;  // how much of the rule did fit
  std::string reason;
  std::optional<Condition> while_true;  // if the miss depends on symbolic sizes
};

}  // namespace graphopt::rules
