#include "codegen/kernel.h"

#include <algorithm>
#include <set>

namespace graphopt {

bool is_needed_later(const Kernel& kernel, const Member& member) {
  return std::ranges::any_of(kernel.members, [&](const Member& other) {
    return other.stage > member.stage &&
           std::ranges::count(accesses(other.computation).reads, member.buffer()) > 0;
  });
}

void reduce_in_parts(const Kernel& kernel, Member& member, const Sym& parts,
                     std::vector<Buffer>& buffers) {
  const Buffer result = buffers[member.buffer()];
  ExprNode target = *member.computation.target.get();
  target.id = static_cast<int>(buffers.size());
  target.index = target.index + Sym::variable(kPartVariable, max(parts, 2)) * kernel.row_length();
  member.computation.target = Expr(std::move(target));
  buffers.push_back({.dtype = result.dtype,
                     .elements = parts * kernel.row_length(),
                     .name = result.name + " in parts"});
}

Accesses accesses(const Kernel& kernel) {
  std::set<int> reads;
  std::set<int> computed;
  Accesses found;
  for (const Member& member : kernel.members) {
    for (const int buffer : accesses(member.computation).reads) {
      if (!computed.contains(buffer) && reads.insert(buffer).second) found.reads.push_back(buffer);
    }
    if (computed.insert(member.buffer()).second && member.is_stored)
      found.writes.push_back(member.buffer());
  }
  return found;
}

}  // namespace graphopt
