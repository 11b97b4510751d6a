#include "libtorch/installation.h"

#include <dlfcn.h>
#include <link.h>

#include <vector>

#include "graphopt/version.h"
#include "support/environment.h"
#include "support/files.h"
#include "support/format.h"
#include "support/process.h"

namespace graphopt {
namespace libtorch {
namespace fs = std::filesystem;
namespace {

constexpr const char* kLibrary = "libtorch_cpu.so";
constexpr const char* kHowToName =
    "install torch, or set GRAPHOPT_TORCH to the folder that holds its lib/ and include/";

int version_part(const std::string& header, const char* part) {
  const std::string definition = fmt::format("#define TORCH_VERSION_{} ", part);
  const size_t start = header.find(definition);
  return start == std::string::npos ? 0 : std::stoi(header.substr(start + definition.size()));
}

std::optional<Installation> installed_in(const fs::path& folder) {
  std::error_code missing;
  const fs::path library = fs::canonical(folder / "lib" / kLibrary, missing);
  if (folder.empty() || missing) return std::nullopt;
  // conda's torch package only links to the libraries, and the headers lie beside the real ones.
  for (const fs::path& root : {fs::canonical(folder), library.parent_path().parent_path()}) {
    // Releases before 2.10 have only the second.
    for (const char* name :
         {"include/torch/headeronly/version.h", "include/torch/csrc/api/include/torch/version.h"}) {
      if (!fs::exists(root / name, missing)) continue;
      const std::string header = read_file(root / name);
      const Release release = {version_part(header, "MAJOR"), version_part(header, "MINOR")};
      return Installation{
          root, release,
          fmt::format("{}.{}.{}", release.major, release.minor, version_part(header, "PATCH"))};
    }
  }
  return std::nullopt;
}

// The folder that must be used, if any: two copies of libtorch cannot share a process.
fs::path prescribed_folder() {
  void* loaded = dlopen(kLibrary, RTLD_LAZY | RTLD_NOLOAD);
  const link_map* map = nullptr;
  if (loaded == nullptr || dlinfo(loaded, RTLD_DI_LINKMAP, static_cast<void*>(&map)) != 0)
    return environment_variable("GRAPHOPT_TORCH");
  return fs::weakly_canonical(fs::path(map->l_name).parent_path()).parent_path();
}

fs::path ask_python() {
  if (find_program("python3").empty()) return {};
  constexpr const char* kScript =
      "import importlib.util as u; "
      "print(u.find_spec('torch').submodule_search_locations[0], end='')";
  const auto [succeeded, output] = run_program({"python3", "-W", "ignore", "-c", kScript}, "/");
  return succeeded ? output : "";
}

std::optional<Installation> search() {
  if (const fs::path folder = prescribed_folder(); !folder.empty()) return installed_in(folder);
  if (auto found = installed_in(library_directory() / "../../../torch")) return found;
  if (auto found = installed_in(GRAPHOPT_CONFIGURED_TORCH)) return found;
  return installed_in(ask_python());
}

}  // namespace

const std::optional<Installation>& find() {
  static const std::optional<Installation> found = search();
  return found;
}

bool is_loaded() { return dlopen(kLibrary, RTLD_LAZY | RTLD_NOLOAD) != nullptr; }

const Installation& require() {
  const std::optional<Installation>& torch = find();
  if (!torch) {
    const std::string folder = prescribed_folder();
    if (folder.empty())
      fail<SystemError>("this needs PyTorch, and none was found\n  help: {}", kHowToName);
    fail<SystemError>("{} does not hold lib/{} and PyTorch's headers\n  help: {}", folder, kLibrary,
                      kHowToName);
  }
  if (torch->release < kOldestSupported) {
    fail<SystemError>("graphopt needs PyTorch {}.{} or later, but {} holds {}",
                      kOldestSupported.major, kOldestSupported.minor, torch->folder.string(),
                      torch->version);
  }
  return *torch;
}

bool was_configured(const Installation& torch) {
  const std::optional<Installation> configured = installed_in(GRAPHOPT_CONFIGURED_TORCH);
  return configured && configured->folder == torch.folder &&
         torch.version == GRAPHOPT_CONFIGURED_TORCH_VERSION;
}

}  // namespace libtorch

const char* torch_version() {
  const std::optional<libtorch::Installation>& torch = libtorch::find();
  return torch ? torch->version.c_str() : "none";
}

}  // namespace graphopt
