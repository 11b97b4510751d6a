#include "libtorch/recipes.h"

#include <map>
#include <set>

#include "support/files.h"
#include "support/format.h"
#include "support/process.h"
#include "support/stable_hash.h"

namespace graphopt::libtorch {
namespace fs = std::filesystem;
namespace {

fs::path installed_sources() { return library_directory() / "graphopt/parts"; }

std::vector<fs::path> own_include_folders() {
  const fs::path root = installed_sources();
  return {root / "src", root / "include", root / "third_party",
          library_directory() / "graphopt/include"};
}

std::set<fs::path> source_files(const Part& part) {
  std::set<fs::path> files;
  std::error_code missing;
  for (const fs::directory_entry& entry : fs::directory_iterator(part.sources, missing)) {
    if (entry.path().extension() == ".cpp") files.insert(entry.path());
  }
  if (files.empty())
    fail<SystemError>("{} has no sources\n  help: install graphopt again", part.sources.string());
  return files;
}

// Adds the file, and each header that it reaches among those that graphopt installs.
void hash_with_includes(const fs::path& file, std::map<fs::path, uint64_t>& hashes) {
  if (hashes.contains(file)) return;
  const std::string text = read_file(file);
  hashes[file] = stable_hash(text);
  std::vector<fs::path> folders = own_include_folders();
  folders.push_back(file.parent_path());
  constexpr std::string_view kDirective = "#include ";
  for (size_t at = 0; (at = text.find(kDirective, at)) != std::string::npos;) {
    at += kDirective.size() + 1;
    const std::string name = text.substr(at, text.find_first_of("\">\n", at) - at);
    for (const fs::path& folder : folders) {
      std::error_code missing;
      if (fs::is_regular_file(folder / name, missing))
        hash_with_includes((folder / name).lexically_normal(), hashes);
    }
  }
}

Command command_for(const Part& part, const Installation& torch) {
  // libtorch's inline functions must be compiled as they were in the library, with NDEBUG.
  Command command = {
      "-std=c++20", "-shared", "-fPIC",   "-pipe", "-w", "-DNDEBUG", "-DAT_PER_OPERATOR_HEADERS",
      "part.cpp",   "-o",      "part.so", "-s"};
  std::vector<fs::path> folders = own_include_folders();
  folders.push_back(torch.folder / "include");
  folders.push_back(torch.folder / "include/torch/csrc/api/include");
  for (const fs::path& folder : folders) {
    command.push_back("-I" + folder.string());
    // A bundle ships the bridge, whose assertions would otherwise name this machine's folders.
    command.push_back(fmt::format("-fmacro-prefix-map={}/=", folder.string()));
  }
  command.insert(command.end(), part.options.begin(), part.options.end());
  const std::string libraries = torch.folder / "lib";
  command.insert(command.end(), {"-L" + libraries, "-ltorch_cpu", "-lc10", "-ldl", "-Xlinker",
                                 "-rpath", "-Xlinker", libraries});
  return command;
}

}  // namespace

Part bridge() {
  const fs::path sources = installed_sources() / "src/bridge";
  return {"the bridge to libtorch",
          "libgraphopt_bridge.so",
          sources,
          {"-O2", "-Xlinker", "--version-script=" + (sources / "exports.map").string()}};
}

// Reading takes no time beside loading libtorch, so these are compiled for a short wait.
Part readers() {
  return {"the readers of .pt2 and TorchScript files",
          "libgraphopt_readers.so",
          installed_sources() / "src/frontend/torch",
          {"-O0", "-DFMT_HEADER_ONLY", "-L" + library_directory().string(), "-lgraphopt"}};
}

Part python_extension(const fs::path& python_headers) {
  return {"the Python extension",
          fmt::format("_graphopt.{}.so", python_headers.filename().string()),
          installed_sources() / "python/native",
          {"-O2", "-fvisibility=hidden", "-I" + python_headers.string(), "-ltorch_python"}};
}

std::string fingerprint(const Part& part, const Installation& torch) {
  std::map<fs::path, uint64_t> hashes;
  for (const fs::path& file : source_files(part)) hash_with_includes(file, hashes);
  // The size tells two builds of one version apart. Times do not survive in container images.
  std::string text =
      fmt::format("{} {} {}", torch.version, fs::file_size(torch.library("torch_cpu")),
                  fmt::join(command_for(part, torch), " "));
  for (const auto& [file, hash] : hashes) text += fmt::format(" {:x}", hash);
  return fmt::format("{} for PyTorch {}, {:016x}", part.name, torch.version, stable_hash(text));
}

std::string build(const Part& part, const Installation& torch) {
  // libtorch's headers take most of the time, and one unit reads them once.
  // Its own DLPack header comes first, since it may need a later one than graphopt has.
  std::string unit = "#include <ATen/dlpack.h>\n";
  for (const fs::path& file : source_files(part))
    unit += fmt::format("#include \"{}\"\n", file.string());
  const TemporaryDirectory folder;
  write_file(folder.path() / "part.cpp", unit);
  Command command = command_for(part, torch);
  command.insert(command.begin(), host_compiler());
  const auto [succeeded, output] = run_program(command, folder.path());
  if (succeeded) return read_file(folder.path() / "part.so");

  check_for_full_temporary_folder(output);
  std::string advice;
  if (output.find("Python.h: No such file") != std::string::npos) {
    advice = "\n  help: install Python's headers, such as Debian's python3-dev";
  } else if (output.find("pybind11.h: No such file") != std::string::npos) {
    advice =
        "\n  help: this PyTorch comes without pybind11; install the version that it was built with";
  } else if (torch.release > kNewestTried) {
    advice = fmt::format("\n  help: use PyTorch {}.{}, or a newer graphopt", kNewestTried.major,
                         kNewestTried.minor);
  }
  constexpr size_t kLongestLog = 4000;
  fail<SystemError>("cannot build {} for PyTorch {}{}\n{}", part.name, torch.version, advice,
                    output.substr(0, kLongestLog));
}

}  // namespace graphopt::libtorch
