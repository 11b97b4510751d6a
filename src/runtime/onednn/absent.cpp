// In the place of this folder's other files, when graphopt is built without oneDNN.
#include "runtime/onednn/onednn.h"

namespace graphopt::runtime {

bool has_half_instructions(DLDataType /*dtype*/) { return false; }

RoutinePointer with_full_team(RoutinePointer /*onednn*/, const RoutineSpec& spec,
                              MakeRoutine make_own) {
  return make_own(spec);
}

RoutinePointer try_onednn_matmul(const RoutineSpec& /*spec*/) { return nullptr; }

RoutinePointer try_onednn_convolution(const RoutineSpec& /*spec*/, const Geometry& /*geometry*/,
                                      Direction /*direction*/) {
  return nullptr;
}

RoutinePointer try_onednn_weight_gradient(const RoutineSpec& /*spec*/,
                                          const Geometry& /*geometry*/) {
  return nullptr;
}

}  // namespace graphopt::runtime
