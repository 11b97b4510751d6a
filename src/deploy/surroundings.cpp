#include "deploy/surroundings.h"

#include <regex>

#include "codegen/cuda/toolchain.h"
#include "graphopt/version.h"
#include "libtorch/installation.h"
#include "support/files.h"
#include "support/format.h"
#include "support/process.h"

namespace graphopt {
namespace fs = std::filesystem;
namespace {

std::string describe_torch() {
  const std::optional<libtorch::Installation>& torch = libtorch::find();
  if (!torch) return "none, so only graphs of built-in ops in JSON or text can be compiled";
  return fmt::format("{} in {}", torch->version, torch->folder.string());
}

std::string describe_program(const fs::path& program, const char* version_flag) {
  const TemporaryDirectory scratch;
  const std::string printed = run_program({program, version_flag}, scratch.path()).output;
  std::smatch version;
  std::regex_search(printed, version, std::regex(R"(\d+\.\d+\.\d+)"));
  return fmt::format("{} at {}", version.empty() ? "an unknown version" : version.str(),
                     program.string());
}

std::string describe_compiler() {
  const fs::path compiler = find_program(host_compiler());
  if (compiler.empty())
    return fmt::format("none at '{}', so nothing can be built", host_compiler());
  return describe_program(compiler, "-dumpfullversion");
}

std::string describe_onednn() {
  const std::string_view folder = GRAPHOPT_ONEDNN_DIR;
  if (folder.empty())
    return "none when graphopt was built, so half precision and narrow convolutions are slower";
  return fmt::format("{} in {}", GRAPHOPT_ONEDNN_VERSION, folder);
}

std::string describe_cuda() {
  const fs::path nvcc = cuda::find_nvcc();
  if (nvcc.empty()) return "no nvcc, so there is no CUDA target";
  return "nvcc " + describe_program(nvcc, "--version");
}

}  // namespace

std::string describe_surroundings() {
  return fmt::format("graphopt  {} in {}\ntorch     {}\ng++       {}\noneDNN    {}\nCUDA      {}\n",
                     version(), library_directory().parent_path().string(), describe_torch(),
                     describe_compiler(), describe_onednn(), describe_cuda());
}

}  // namespace graphopt
