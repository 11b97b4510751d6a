#include "codegen/launch_cost.h"

namespace graphopt {
namespace {

Sym distinct_bytes(const TensorType& type) {
  Sym bytes = byte_size(type.dtype);
  for (int dim = 0; dim < type.rank(); ++dim) {
    if (type.strides[dim] != 0) bytes = bytes * type.sizes[dim];
  }
  return bytes;
}

}  // namespace

LaunchCost cost_of(const Launch& launch, const std::vector<Buffer>& buffers) {
  LaunchCost cost;
  if (const auto* call = std::get_if<RoutineCall>(&launch.work)) {
    cost.flops = call->flops;
    call->for_each_tensor([&](const Strided& tensor, bool /*is_written*/) {
      cost.bytes = cost.bytes + distinct_bytes(tensor.type);
    });
    return cost;
  }
  const auto& kernel = std::get<Kernel>(launch.work);
  // A lookup touches no more of its table than the kernel has elements.
  const Sym elements = substitute_axes(product(kernel.extents), Shape(kernel.extents.size()));
  const Accesses touched = accesses(kernel);
  for (const auto* list : {&touched.reads, &touched.writes}) {
    for (const int index : *list) {
      const Buffer& buffer = buffers[index];
      cost.bytes = cost.bytes +
                   (buffer.elements.example() > elements.example() ? elements : buffer.elements) *
                       byte_size(buffer.dtype);
    }
  }
  return cost;
}

}  // namespace graphopt
