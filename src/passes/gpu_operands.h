// Reshapes the work of NVIDIA's libraries, so that it reaches their fast kernels.
#pragma once

#include "graphopt/graph.h"

namespace graphopt {

// Tensor cores need rows of a multiple of 16 bytes, so large products with other sizes, such as a
// vocabulary of 50,257, are padded. The padding fuses into the kernels that make their operands.
void pad_products(Graph& graph, bool has_tf32_products);

// cuDNN would add a bias in a pass of its own, whereas an addition fuses into what follows.
void separate_convolution_biases(Graph& graph);

}  // namespace graphopt
