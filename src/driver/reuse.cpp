#include "driver/reuse.h"

#include <fstream>

#include "codegen/cuda/toolchain.h"
#include "graphopt/version.h"
#include "support/cache.h"
#include "support/files.h"
#include "support/format.h"
#include "support/outputs.h"
#include "support/process.h"
#include "support/stable_hash.h"

namespace graphopt {
namespace fs = std::filesystem;
namespace {

// A library finds its dependencies by path, so where a tool is matters as well as what it is.
std::string describe_tools() {
  std::string text = fmt::format("torch {}\n", torch_version());
  for (const fs::path& tool :
       {library_directory() / "libgraphopt.so", library_directory() / "libgraphopt_runtime.a",
        find_program(host_compiler()), cuda::find_nvcc()}) {
    if (tool.empty()) continue;
    text += fmt::format("{} {} {}\n", fs::canonical(tool).string(), fs::file_size(tool),
                        fs::last_write_time(tool).time_since_epoch().count());
  }
  return text;
}

// Machines that share a home folder share the cache.
std::string describe_processor() {
  std::ifstream cores("/proc/cpuinfo");
  std::string text;
  for (std::string line; std::getline(cores, line) && !line.empty();) {
    for (const char* field : {"model name", "flags", "Features", "CPU part"}) {
      if (line.starts_with(field)) text += line + '\n';
    }
  }
  return text;
}

}  // namespace

std::string describe_inputs(const FileJob& job) {
  std::string text;
  for (const auto& [name, path] : job.entries)
    text += fmt::format(" {}={:x}", name, stable_hash(read_user_file(path)));
  for (const fs::path& file : job.other_inputs)
    text += fmt::format(" {:x}", stable_hash(read_user_file(file)));
  return text;
}

std::string compile_or_reuse(const FileJob& job, const CompileOptions& options,
                             const std::string& settings, const Host* host) {
  const Cache cache = Cache::of_user();
  const std::string key = fmt::format("{}\n{}{}{}", settings, describe_tools(),
                                      describe_processor(), describe_inputs(job));
  std::vector<fs::path> outputs = job.reports;
  outputs.push_back(job.output);
  const auto key_of = [&](size_t output) { return fmt::format("output {} of {}", output, key); };

  std::vector<std::string> contents;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (auto found = cache.find(key_of(i))) contents.push_back(*std::move(found));
  }
  if (contents.size() == outputs.size()) {
    std::vector<OutputFile> files;
    for (size_t i = 0; i < outputs.size(); ++i) files.push_back({outputs[i], contents[i]});
    replace_files(files);
    return "";
  }
  const Report report = compile_files(job, options);
  // The key knows neither Python's code nor the kernels' files.
  if ((host != nullptr && host->was_asked()) || !report.kernel_files.empty()) return "";
  for (size_t i = 0; i < outputs.size(); ++i) cache.store(key_of(i), read_file(outputs[i]));
  cache.trim();
  return cache.fault();
}

}  // namespace graphopt
