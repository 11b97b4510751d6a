#include "codegen/cpu/toolchain.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <future>
#include <mutex>

#include "support/cache.h"
#include "support/files.h"
#include "support/format.h"
#include "support/process.h"

namespace graphopt::cpu {
namespace {

using Command = std::vector<std::string>;

std::string compiler() {
  const char* chosen = std::getenv("GRAPHOPT_CXX");  // NOLINT(concurrency-mt-unsafe)
  if (chosen != nullptr && *chosen != '\0') return chosen;
  std::error_code missing;
  return std::filesystem::exists(GRAPHOPT_DEFAULT_CXX, missing) ? GRAPHOPT_DEFAULT_CXX : "g++";
}

// Products, convolutions and attention choose their instructions at run time, whatever this is.
std::string machine_flag(const std::string& arch) {
#ifdef __x86_64__
  constexpr const char* kBaseline = "x86-64";
#else
  constexpr const char* kBaseline = "armv8-a";
#endif
  return "-march=" + (arch == "portable" ? kBaseline : arch);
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
          machine_flag(arch),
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
  const std::string onednn = GRAPHOPT_ONEDNN_DIR;  // NOLINT(readability-redundant-string-init)
  // -Xlinker, unlike -Wl, does not split a path at its commas. A bundle overwrites the search path,
  // for which the extra slashes keep room.
  for (const std::string& option : Command{
           "--undefined=graphopt_entry", "--version-script=exports.map", "--no-undefined",
           "--as-needed", "--gc-sections", "-rpath", (onednn.empty() ? own : onednn) + "/////"}) {
    command.insert(command.end(), {"-Xlinker", option});
  }
  command.insert(command.end(), {own + "/libgraphopt_runtime.a", "-fopenmp"});
  if (!onednn.empty()) command.insert(command.end(), {"-L" + onednn, "-ldnnl"});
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

// All that decides an object file's bytes, other than its source. The compiler's own account of
// what it would run has its version, and the features that "native" stands for.
std::string describe_compiler(const std::filesystem::path& folder, const std::string& arch) {
  Command command = compile_command("unit", arch, "-O2");
  command.insert(command.end(), {"-###", "-fsyntax-only"});
  write_file(folder / "unit.cpp", "");
  Process process(std::move(command), folder, "compiler.log");
  finish(process, arch);
  return process.output();
}

// Compiles those that the cache lacks, the longest first, and one on each core at a time.
void compile_units(const std::vector<std::string>& units, const std::vector<std::string>& files,
                   const std::filesystem::path& folder, const std::string& arch,
                   const Progress& progress) {
  const Cache cache;
  const std::string compiler = describe_compiler(folder, arch);
  std::vector<size_t> missing;
  for (size_t i = 0; i < units.size(); ++i) {
    if (const auto object = cache.find(compiler + units[i])) {
      write_file(folder / (files[i] + ".o"), *object);
    } else {
      missing.push_back(i);
    }
  }
  std::ranges::sort(missing, std::greater(), [&](size_t i) { return units[i].size(); });
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  int done = 0;
  const auto work = [&] {
    for (size_t taken = next++; taken < missing.size(); taken = next++) {
      const size_t i = missing[taken];
      write_file(folder / (files[i] + ".cpp"), units[i]);
      Process process(compile_command(files[i], arch, i + 1 == units.size() ? "-O0" : "-O2"),
                      folder, files[i] + ".log");
      finish(process, arch);
      cache.store(compiler + units[i], read_file(folder / (files[i] + ".o")));
      const std::scoped_lock lock(mutex);
      progress(++done, static_cast<int>(missing.size()));
    }
  };
  std::vector<std::future<void>> workers;
  while (workers.size() < std::min(usable_cores(), missing.size()))
    workers.push_back(std::async(std::launch::async, work));
  for (std::future<void>& worker : workers) worker.get();
  cache.trim();
}

// Assembles the table that the runtime calls graphopt_weights, and returns its file's stem. The
// linker puts .lrodata last, so that its size is no obstacle to addressing the rest.
std::string assemble_weights(const std::vector<Input>& inputs,
                             const std::filesystem::path& folder) {
  std::string table =
      ".section .data.rel.ro,\"aw\"\n.globl graphopt_weights\n"
      ".hidden graphopt_weights\n.balign 8\ngraphopt_weights:\n";
  std::string data = ".section .note.GNU-stack,\"\",%progbits\n.section .lrodata,\"a\"\n";
  for (const Input& input : inputs) {
    const std::string name = fmt::format("weight_{}", input.value->index());
    table += fmt::format(".quad {}\n", input.weight ? name : "0");
    if (!input.weight) continue;
    write_file(folder / name, *input.weight);
    data += fmt::format(".balign 64\n{0}:\n.incbin \"{0}\"\n", name);
  }
  write_file(folder / "weights.s", table + data);
  Process assembler({compiler(), "-c", "weights.s", "-o", "weights.o"}, folder, "weights.log");
  finish(assembler, "");
  return "weights";
}

}  // namespace

std::string build_library(const Source& source, const std::vector<Input>& inputs,
                          const std::string& arch, const Progress& progress) {
  const TemporaryDirectory folder;
  const std::vector<std::string> units = translation_units(source);
  std::vector<std::string> files;
  files.reserve(units.size());
  // An object holds its source's name, which must not depend on the library that first needed it.
  for (const std::string& unit : units)
    files.push_back(fmt::format("unit_{:016x}", std::hash<std::string>()(unit)));
  compile_units(units, files, folder.path(), arch, progress);
  if (std::ranges::any_of(inputs, [](const Input& input) { return input.weight != nullptr; }))
    files.push_back(assemble_weights(inputs, folder.path()));
  write_file(folder.path() / "exports.map", "{ global: graphopt_entry; local: *; };\n");
  Process linker(link_command(files, source.routines.contains("torch_call")), folder.path(),
                 "link.log");
  finish(linker, arch);
  return read_file(folder.path() / "out.so");
}

}  // namespace graphopt::cpu
