#include "codegen/kernel.h"

#include <algorithm>

namespace graphopt {
namespace {

void add(std::vector<int>& buffers, int buffer) {
  if (std::ranges::find(buffers, buffer) == buffers.end()) buffers.push_back(buffer);
}

}  // namespace

Accesses accesses(const Computation& computation) {
  Accesses found{.writes = {computation.buffer()}};
  computation.for_each_node([&](const ExprNode& node) {
    const bool is_plain_store =
        &node == computation.target.get() && computation.kind != Computation::Kind::Scatter;
    if (node.kind == ExprNode::Kind::Load && !is_plain_store) add(found.reads, node.id);
  });
  return found;
}

Accesses accesses(const RoutineCall& call) {
  Accesses found;
  for (const auto& tensor : call.reads) {
    if (tensor) add(found.reads, tensor->buffer);
  }
  for (const auto& tensor : call.writes) {
    if (tensor) add(found.writes, tensor->buffer);
  }
  return found;
}

Accesses accesses(const Kernel& kernel) {
  Accesses found;
  std::vector<int> computed;
  for (const Member& member : kernel.members) {
    for (const int buffer : accesses(member.computation).reads) {
      if (std::ranges::find(computed, buffer) == computed.end()) add(found.reads, buffer);
    }
    computed.push_back(member.buffer());
    if (member.is_stored) add(found.writes, member.buffer());
  }
  return found;
}

}  // namespace graphopt
