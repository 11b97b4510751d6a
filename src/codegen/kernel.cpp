#include "codegen/kernel.h"

#include <set>

namespace graphopt {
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
