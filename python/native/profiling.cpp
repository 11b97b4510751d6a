#include "profiling.h"

#include <cstring>
#include <string>
#include <string_view>
#include <unordered_map>

namespace graphopt::python {

ProfiledPass::ProfiledPass(const graphopt_library& library, const char* name) {
  if (!event_.isActive()) return;
  event_.before(name);
  if (library.abi_version < GRAPHOPT_ABI_OBSERVES_STEPS) return;
  observer_ = {.context = this,
               .begin =
                   [](void* self, const char* step, const char* origin) {
                     static_cast<ProfiledPass*>(self)->begin_step(step, origin);
                   },
               .end = [](void* self) { static_cast<ProfiledPass*>(self)->open_steps_.pop_back(); }};
  observe_ = library.observe;
  outer_observer_ = observe_(&observer_);
}

ProfiledPass::~ProfiledPass() {
  if (observe_ != nullptr) observe_(outer_observer_);
}

// The profiler's table sums by name. That suits a routine, but a kernel's number says nothing, so
// its name also gets the end of its origin, as in "forward node y (aten.tanh, model.py:12)".
void ProfiledPass::begin_step(const char* name, const char* origin) {
  std::string label = std::string("graphopt::") + name;
  const char* source = std::strstr(origin, " (");
  if (source != nullptr && std::string_view(name).starts_with("kernel_")) label += source;
  const std::unordered_map<std::string, c10::IValue> details{{"origin", origin}};
  open_steps_.emplace_back().before(label, c10::ArrayRef<const c10::IValue>(), &details);
}

}  // namespace graphopt::python
