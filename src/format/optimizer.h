// The optimizer that a graph's metadata may describe, which makes each call a whole training step.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt {

// The fields are those of torch.optim's parameter groups.
struct Optimizer {
  struct Sgd {
    double momentum = 0;
    double dampening = 0;
    bool nesterov = false;
  };
  struct Adam {
    double beta1 = 0;
    double beta2 = 0;
    double eps = 0;
    bool amsgrad = false;
    bool decoupled_weight_decay = false;
  };
  struct Group {
    std::variant<Sgd, Adam> algorithm;
    double weight_decay = 0;
    bool maximize = false;
    std::vector<std::string> parameters;  // their labels
  };

  std::vector<Group> groups;
  std::optional<double> max_grad_norm;
};

bool has_optimizer(const Graph& graph);
Optimizer read_optimizer(const Graph& graph);
// Leaves an ordinary pair, which ignores the optimizer's inputs.
void remove_optimizer(Graph& graph);

}  // namespace graphopt
