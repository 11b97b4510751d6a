#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <sstream>

#include "format/weight_files.h"
#include "graphopt/library.h"
#include "libtorch/parts.h"
#include "report/description.h"
#include "support/elf.h"
#include "support/file_kinds.h"
#include "support/files.h"
#include "support/format.h"
#include "support/leftovers.h"
#include "support/outputs.h"
#include "support/process.h"

namespace graphopt {
namespace fs = std::filesystem;
namespace {

constexpr const char* kMarker = "graphopt-bundle.json";

// These belong to the machine: the C library, and NVIDIA's driver.
bool comes_with_system(std::string_view name) {
  constexpr std::array kPrefixes = {"ld-linux",     "libc.so",       "libm.so",  "libmvec.so",
                                    "libdl.so",     "libpthread.so", "librt.so", "libutil.so",
                                    "libresolv.so", "libcuda.so"};
  return std::ranges::any_of(kPrefixes,
                             [&](const char* prefix) { return name.starts_with(prefix); });
}

// Libraries that one of these opens by itself while it runs, from its own folder.
bool is_loaded_later(std::string_view name, std::string_view by) {
  constexpr std::array kMklKernels = {"libmkl_def", "libmkl_mc", "libmkl_avx", "libmkl_vml"};
  if (by.starts_with("libcudnn.so")) return name.starts_with("libcudnn_");
  return by.starts_with("libmkl_core") && std::ranges::any_of(kMklKernels, [&](const char* prefix) {
           return name.starts_with(prefix);
         });
}

class Bundler {
 public:
  explicit Bundler(fs::path folder) : folder_(std::move(folder)) {
    fs::create_directories(folder_ / "lib");
  }

  void add(const fs::path& library, const fs::path& place, std::string_view search_path) {
    std::string image = read_file(library);
    const std::vector<std::string> needed = elf::needed_libraries(image);
    elf::set_search_path(image, search_path);
    replace_files({{folder_ / place, image, true, {library}}});
    image = {};
    if (std::ranges::any_of(needed,
                            [&](const std::string& name) { return !found_.contains(name); }))
      ask_loader(library);
    for (const std::string& name : needed) add_dependency(name);
  }

 private:
  void ask_loader(const fs::path& library) {
    const TemporaryDirectory scratch;
    std::istringstream lines(
        run_program({"ldd", fs::absolute(library).string()}, scratch.path()).output);
    for (std::string line; std::getline(lines, line);) {
      const size_t arrow = line.find(" => /");
      if (arrow == std::string::npos) continue;
      const size_t start = line.find_first_not_of(" \t");
      found_.emplace(line.substr(start, arrow - start),
                     line.substr(arrow + 4, line.rfind(" (") - arrow - 4));
    }
  }

  // The loader lists a file once, though it may be needed under several names.
  [[nodiscard]] fs::path locate(const std::string& name) const {
    if (found_.contains(name)) return found_.at(name);
    for (const auto& [other, path] : found_) {
      if (!comes_with_system(other) && fs::exists(path.parent_path() / name))
        return path.parent_path() / name;
    }
    if (fs::exists(library_directory() / name)) return library_directory() / name;
    fail<SystemError>("cannot find {}\n  help: bundle the library where it was compiled", name);
  }

  // The installed library of this name only finds or builds the bridge, which a bundle cannot do.
  void add_bridge(const fs::path& place) {
    const TemporaryDirectory scratch(folder_);
    const fs::path bridge = scratch.path() / place.filename();
    replace_files({{bridge, libtorch::obtain({libtorch::bridge()}).front(), true}});
    add(bridge, place, "$ORIGIN");
  }

  void add_dependency(const std::string& name) {
    const fs::path place = fs::path("lib") / fs::path(name).filename();
    if (comes_with_system(name) || fs::exists(folder_ / place)) return;
    if (name == "libgraphopt_torch.so") return add_bridge(place);
    const fs::path file = fs::canonical(locate(name));
    if (const auto [first, is_new] = names_.emplace(file, name); !is_new)
      return fs::create_symlink(first->second, folder_ / place);
    add(file, place, "$ORIGIN");
    for (const fs::directory_entry& sibling : fs::directory_iterator(file.parent_path())) {
      const std::string other = sibling.path().filename();
      if (!is_loaded_later(other, name) || other.find(".so") == std::string::npos) continue;
      found_.emplace(other, sibling.path());
      add_dependency(other);
    }
  }

  fs::path folder_;
  std::map<std::string, fs::path> found_;
  std::map<fs::path, std::string> names_;  // under which each file was copied
};

void check_libraries(const fs::path& library, const std::vector<fs::path>& extras) {
  check_kind(
      library, kind_of_file(library), {FileKind::Library},
      {"a library that graphopt compiled", "compile a graph with 'graphopt FILE -o LIB.so'"});
  for (const char* taken : {"lib", "include", kMarker}) {
    if (library.filename() == taken)
      fail("a bundle has a '{}' of its own\n  help: give the library another name", taken);
  }
  std::map<fs::path, fs::path> by_name;
  for (const fs::path& extra : extras) {
    check_kind(extra, kind_of_file(extra), {FileKind::Library},
               {"a shared library", "--with takes a library that the bundle should hold too"});
    if (!file_starts_with(extra, kElfMagic)) fail("{} is not a shared library", extra.string());
    const fs::path& first = by_name.emplace(extra.filename(), extra).first->second;
    if (!fs::equivalent(first, extra)) {
      fail("{} and {} would both be lib/{}\n  help: give one of them another name", first.string(),
           extra.string(), extra.filename().string());
    }
  }
}

void fill(const fs::path& draft, const fs::path& library, const std::vector<fs::path>& extras) {
  const Json description = in_context([&] { return library.string(); },
                                      [&] { return description_in(map_file(library).view); });
  Bundler bundler(draft);
  bundler.add(library, library.filename(), "$ORIGIN/lib");
  if (description.contains("weights_beside")) {
    const fs::path weights = weights_path(library);
    replace_files({{draft / weights.filename(), map_file(weights).view, false, {weights}}});
  }
  for (const fs::path& extra : extras) bundler.add(extra, "lib" / extra.filename(), "$ORIGIN");
  for (const char* header : {"graphopt/abi.h", "graphopt/kernel.h", "graphopt/run.h",
                             "graphopt/run_tensor.h", "dlpack/dlpack.h"}) {
    fs::create_directories((draft / "include" / header).parent_path());
    fs::copy_file(library_directory() / "graphopt/include" / header, draft / "include" / header);
  }
  replace_files({{draft / kMarker, description.dump(1) + "\n", false, {library}}});
}

// The files appear together. An empty folder that exists stays, and with it its permissions.
void make_folder(const fs::path& folder, const std::function<void(const fs::path&)>& fill_draft) {
  fs::path place = fs::weakly_canonical(fs::absolute(folder));
  if (!place.has_filename()) place = place.parent_path();
  const bool exists = fs::exists(place);
  fs::create_directories(place.parent_path());
  const TemporaryDirectory scratch(exists ? place : place.parent_path());
  const fs::path draft = scratch.path() / "bundle";
  fill_draft(draft);
  with_leftovers([&](Leftovers& /*leftovers*/) {
    if (!exists) return fs::rename(draft, place);
    const std::vector<fs::path> entries(fs::directory_iterator(draft), {});
    for (const fs::path& entry : entries) fs::rename(entry, place / entry.filename());
  });
}

}  // namespace

std::vector<fs::path> bundle(const fs::path& library, const fs::path& folder,
                             const std::vector<fs::path>& extras) try {
  if (fs::exists(folder) && !(fs::is_directory(folder) && fs::is_empty(folder)))
    fail("{} exists already\n  help: remove it, or name a new folder", folder.string());
  check_libraries(library, extras);
  make_folder(folder, [&](const fs::path& draft) { fill(draft, library, extras); });
  std::vector<fs::path> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (!entry.is_directory()) files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
} catch (const fs::filesystem_error& error) {
  fail<SystemError>("cannot write {}: {}", folder.string(), error.code().message());
}

}  // namespace graphopt
