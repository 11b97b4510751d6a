#include <dlfcn.h>

#include "graphopt/target.h"
#include "support/files.h"
#include "support/format.h"
#include "targets/queries.h"

namespace graphopt {
namespace {

std::shared_ptr<const Target> load_plugin(const std::filesystem::path& path) {
  // Without a slash, dlopen would search the system's folders.
  void* handle = dlopen(std::filesystem::absolute(path).c_str(), RTLD_NOW | RTLD_LOCAL);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message per thread.
  if (handle == nullptr) fail("cannot load it: {}", dlerror());
  void* entry = dlsym(handle, "graphopt_target");
  if (entry == nullptr)
    fail("it defines no graphopt_target\n  help: --plugin loads a library of ops or rules");
  Target target{.name = path.stem().string()};
  reinterpret_cast<decltype(&graphopt_target)>(entry)(target);
  const std::shared_ptr<OpTable> ops = standard_ops();
  for (const NativeOp& native : target.native) targets::check_name(native.op, *ops);
  for (const std::string& name : target.forbidden) targets::check_name(name, *ops);
  return std::make_shared<const Target>(std::move(target));
}

}  // namespace

std::shared_ptr<const Target> load_target(const std::filesystem::path& path) {
  if (!file_starts_with(path, kElfMagic))
    return parse_target(read_text_file(path), path == "-" ? "<stdin>" : path.string());
  return in_context([&] { return path.string(); }, [&] { return load_plugin(path); });
}

}  // namespace graphopt
