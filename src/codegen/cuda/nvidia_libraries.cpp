#include "codegen/cuda/nvidia_libraries.h"

#include "libtorch/installation.h"
#include "support/environment.h"
#include "support/files.h"
#include "support/format.h"

namespace graphopt::cuda {
namespace {

namespace fs = std::filesystem;

// Empty without a PyTorch.
fs::path beside_torch(const std::string& name) {
  const std::optional<libtorch::Installation>& torch = libtorch::find();
  return torch ? torch->folder.parent_path() / name : fs::path();
}

bool holds(const fs::path& folder, const fs::path& file) {
  std::error_code missing;
  return !folder.empty() && fs::exists(folder / file, missing);
}

}  // namespace

NvidiaLibrary find_cublas(const std::string& major) {
  NvidiaLibrary found{"libcublasLt.so." + major};
  for (const fs::path& home : {beside_torch("nvidia/cu" + major), beside_torch("nvidia/cublas")}) {
    if (!holds(home, "lib/" + found.file)) continue;
    // That folder has CUDA's own headers too, and those must stay the toolkit's.
    found.include_options = {"-Xcompiler", "-idirafter" + (home / "include").string()};
    found.folder = home / "lib";
  }
  return found;
}

NvidiaLibrary find_cudnn() {
  NvidiaLibrary found{"libcudnn.so.9"};
  const auto include = [&](const fs::path& folder, const char* header) {
    if (!holds(folder, header)) return false;
    found.include_options.insert(found.include_options.end(), {"-I", folder});
    found.identity += read_file(folder / header);
    return true;
  };
  const std::string chosen = environment_variable("GRAPHOPT_CUDNN");
  const fs::path headers =
      chosen.empty() ? beside_torch("nvidia/cudnn/include") : fs::absolute(chosen) / "include";
  if (include(headers, "cudnn_version.h")) {
    found.folder = headers.parent_path() / "lib";
  } else if (!chosen.empty()) {
    fail<SystemError>("GRAPHOPT_CUDNN is {}, which does not hold include/cudnn_version.h", chosen);
  }
  for (const fs::path& folder :
       {library_directory() / "graphopt/cudnn_frontend/include", beside_torch("include")}) {
    if (include(folder, "cudnn_frontend_version.h")) break;
  }
  return found;
}

}  // namespace graphopt::cuda
