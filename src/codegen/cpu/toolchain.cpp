#include "codegen/cpu/toolchain.h"

#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <deque>

#include "support/files.h"
#include "support/format.h"
#include "support/process.h"

namespace graphopt::cpu {
namespace {

using Command = std::vector<std::string>;

// Each unit parses the prelude again, which a few kernels would not repay.
constexpr size_t kFewestKernelsPerUnit = 4;

std::string compiler() {
  const char* chosen = std::getenv("GRAPHOPT_CXX");  // NOLINT(concurrency-mt-unsafe)
  return chosen != nullptr && *chosen != '\0' ? chosen : GRAPHOPT_DEFAULT_CXX;
}

size_t usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

// No fast math and no contraction: an expression must give the same bits wherever it is fused.
Command compile_command(const std::string& file, const std::string& arch,
                        const char* optimization) {
  return {compiler(),
          "-std=c++20",
          optimization,
          "-march=" + arch,
          "-fPIC",
          "-fvisibility=hidden",
          "-fwrapv",
          "-ffp-contract=off",
          "-fno-math-errno",
          "-fno-trapping-math",
          "-fno-strict-aliasing",
          "-fno-exceptions",
          "-fno-tree-vectorize",
          "-pipe",
          "-w",
          "-c",
          file + ".cpp",
          "-o",
          file + ".o"};
}

Command link_command(const std::vector<std::string>& files, bool calls_torch) {
  const std::string own = library_directory().string();
  Command command = {compiler(), "-shared", "-o", "out.so"};
  for (const std::string& file : files) command.push_back(file + ".o");
  // -Xlinker, unlike -Wl, does not split a path at its commas.
  for (const std::string& option :
       Command{"--undefined=graphopt_entry", "--version-script=exports.map", "--no-undefined",
               "--as-needed", "--gc-sections", "-rpath", GRAPHOPT_DEPENDENCY_DIR}) {
    command.insert(command.end(), {"-Xlinker", option});
  }
  command.insert(command.end(), {own + "/libgraphopt_runtime.a", "-L" GRAPHOPT_DEPENDENCY_DIR,
                                 "-ldnnl", "-fopenmp"});
  if (calls_torch)
    command.insert(command.end(),
                   {"-L" + own, "-lgraphopt_torch", "-Xlinker", "-rpath", "-Xlinker", own});
  return command;
}

void finish(Process& process, const std::string& arch) {
  constexpr size_t kLongestLog = 4000;
  if (process.wait() == 0) return;
  const std::string log = process.output().substr(0, kLongestLog);
  if (log.find("-march=") != std::string::npos)
    fail("'{}' is not a CPU that {} knows\n{}", arch, compiler(), log);
  fail<SystemError>("{} failed:\n{}", compiler(), log);
}

}  // namespace

std::string build_library(const Source& source, const std::string& arch) {
  const TemporaryDirectory folder;
  const size_t count =
      std::clamp<size_t>(source.kernels.size() / kFewestKernelsPerUnit, 1, usable_cores());
  const std::vector<std::string> units = translation_units(source, count);
  std::vector<std::string> files;
  std::deque<Process> compilers;
  for (const std::string& unit : units) {
    const std::string& file = files.emplace_back(fmt::format("unit_{}", files.size()));
    write_file(folder.path() / (file + ".cpp"), unit);
    compilers.emplace_back(compile_command(file, arch, &unit == &units.back() ? "-O0" : "-O2"),
                           folder.path(), file + ".log");
  }
  for (Process& process : compilers) finish(process, arch);
  write_file(folder.path() / "exports.map", "{ global: graphopt_entry; local: *; };\n");
  Process linker(link_command(files, source.routines.contains("torch_call")), folder.path(),
                 "link.log");
  finish(linker, arch);
  return read_file(folder.path() / "out.so");
}

}  // namespace graphopt::cpu
