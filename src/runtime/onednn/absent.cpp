// In the place of this folder's other files, when graphopt is built without oneDNN.
#include "runtime/onednn/onednn.h"

namespace graphopt::runtime {

bool has_half_instructions(DLDataType /*dtype*/) { return false; }
bool has_matrix_instructions(DLDataType /*dtype*/) { return false; }

RoutinePointer with_full_team(RoutinePointer /*onednn*/,
                              const std::function<RoutinePointer()>& make_own) {
  return make_own();
}

RoutinePointer try_onednn_matmul(const Routines::Matmul& /*matmul*/, int /*threads*/) {
  return nullptr;
}

RoutinePointer try_onednn_convolution(const Convolving& /*problem*/, int /*threads*/) {
  return nullptr;
}

RoutinePointer try_onednn_weight_gradient(const Correlating& /*problem*/, int /*threads*/) {
  return nullptr;
}

}  // namespace graphopt::runtime
