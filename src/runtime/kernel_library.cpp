// Finds a native kernel in the shared library that a rule has named.
//
// Linking would bind it by name alone: to libc's `step`, to another libops.so that the process has
// loaded, or to this one as it was before it was built again.
#include <dlfcn.h>
#include <link.h>
#include <sys/stat.h>

#include <span>
#include <string>
#include <vector>

#include "runtime/program.h"

namespace graphopt::runtime {
namespace {

link_map* owner_of(void* address) {
  Dl_info ignored;
  void* owner = nullptr;
  dladdr1(address, &ignored, &owner, RTLD_DL_LINKMAP);
  return static_cast<link_map*>(owner);
}

std::vector<std::string> own_search_path() {
  link_map* self = owner_of(reinterpret_cast<void*>(&owner_of));
  Dl_serinfo sizes;
  if (self == nullptr || dlinfo(self, RTLD_DI_SERINFOSIZE, &sizes) != 0) return {};
  std::vector<Dl_serinfo> room(sizes.dls_size / sizeof sizes + 1, sizes);
  if (dlinfo(self, RTLD_DI_SERINFO, room.data()) != 0) return {};
  std::vector<std::string> folders;
  for (const Dl_serpath& folder : std::span(&room[0].dls_serpath[0], sizes.dls_cnt))
    folders.emplace_back(folder.dls_name);
  return folders;
}

// dlopen reuses a library whose path is spelled the same, so each file gets its own spelling.
std::string spelled_for(ino_t file) {
  std::string steps = "/";
  for (; file != 0; file /= 2) steps += file % 2 == 0 ? "./" : ".//";
  return steps;
}

}  // namespace

NativeSymbol* find_kernel(const char* library, const char* name) {
  for (const std::string& folder : own_search_path()) {
    struct stat file{};
    if (stat((folder + "/" + library).c_str(), &file) != 0) continue;
    void* handle = dlopen((folder + spelled_for(file.st_ino) + library).c_str(), RTLD_NOW);
    void* function = handle != nullptr ? dlsym(handle, name) : nullptr;
    if (function != nullptr && owner_of(function) == handle)
      return reinterpret_cast<NativeSymbol*>(function);
  }
  return nullptr;
}

}  // namespace graphopt::runtime
