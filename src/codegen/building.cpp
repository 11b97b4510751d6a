#include "codegen/building.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <mutex>

#include "support/cache.h"
#include "support/format.h"
#include "support/process.h"
#include "support/stable_hash.h"

namespace graphopt {
namespace {

size_t usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

}  // namespace

std::string Workshop::run(const Command& command) const {
  constexpr size_t kLongestLog = 4000;  // about a screenful, which has the first errors
  const auto [succeeded, output] = run_program(command, folder());
  if (succeeded) return output;
  check_for_full_temporary_folder(output);
  fail<SystemError>("{} failed:\n{}", command[0], output.substr(0, kLongestLog));
}

void Workshop::compile(const std::vector<Unit>& units, const std::string& identity,
                       const Progress& progress) {
  const Cache cache = Cache::of_user();
  const auto key = [&](const Unit& unit) {
    return fmt::format("{}{}\n{}", identity, fmt::join(unit.command, " "), unit.text);
  };
  // An object holds its source's name, which must not depend on the library that first needed it.
  const auto stem = [](const Unit& unit) {
    return fmt::format("unit_{:016x}", stable_hash(unit.text));
  };
  std::vector<const Unit*> missing;
  for (const Unit& unit : units) {
    objects_.push_back(stem(unit) + ".o");
    if (const auto object = cache.find(key(unit))) {
      write_file(folder() / objects_.back(), *object);
    } else {
      missing.push_back(&unit);
    }
  }
  std::ranges::sort(missing, std::greater(), [](const Unit* unit) {
    return std::pair(unit->takes_long, unit->text.size());
  });
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  int done = 0;
  const auto work = [&] {
    for (size_t taken = next++; taken < missing.size(); taken = next++) {
      const Unit& unit = *missing[taken];
      const std::string file = stem(unit);
      write_file(folder() / (file + ".cpp"), unit.text);
      Command command = unit.command;
      command.insert(command.end(), {"-c", file + ".cpp", "-o", file + ".o"});
      run(command);
      cache.store(key(unit), read_file(folder() / (file + ".o")));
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

// Assembles the table that the runtime calls graphopt_weights. The linker puts .lbss and .lrodata
// last, so that their size is no obstacle to addressing the rest.
void Workshop::add_weights(const std::vector<Input>& inputs) {
  if (std::ranges::none_of(inputs, [](const Input& input) { return input.weight != nullptr; }))
    return;
  // The assembler and the linker each hold one object's data at a time.
  constexpr size_t kBytesPerObject = size_t{32} << 20;
  std::string text;
  std::vector<std::filesystem::path> included;
  size_t bytes = 0;
  const auto assemble = [&] {
    objects_.push_back(fmt::format("weights_{}.o", objects_.size()));
    write_file(folder() / "weights.s", ".section .note.GNU-stack,\"\",%progbits\n" + text);
    run({host_compiler(), "-c", "weights.s", "-o", objects_.back()});
    for (const std::filesystem::path& file : included) std::filesystem::remove(file);
    included.clear();
    text.clear();
    bytes = 0;
  };
  std::string table =
      ".section .data.rel.ro,\"aw\"\n.globl graphopt_weights\n"
      ".hidden graphopt_weights\n.balign 8\ngraphopt_weights:\n";
  std::map<const std::string*, std::string> names = {{nullptr, "0"}};
  for (const Input& input : inputs) {
    const auto [entry, is_new] =
        names.emplace(input.weight.get(), fmt::format("graphopt_weight_{}", names.size()));
    const std::string& name = entry->second;
    table += fmt::format(".quad {}\n", name);
    if (!is_new) continue;
    const std::string label = fmt::format(".balign 64\n.globl {0}\n.hidden {0}\n{0}:\n", name);
    // An empty cache, or a new optimizer's state, takes no room in the file.
    if (input.weight->find_first_not_of('\0') == std::string::npos) {
      text += fmt::format(".section .lbss,\"aw\",%nobits\n{}.skip {}\n", label,
                          input.weight->size() + 1);
      continue;
    }
    if (bytes > 0 && bytes + input.weight->size() > kBytesPerObject) assemble();
    write_file(included.emplace_back(folder() / name), *input.weight);
    text += fmt::format(".section .lrodata,\"a\"\n{}.incbin \"{}\"\n", label, name);
    bytes += input.weight->size();
  }
  text += table;
  assemble();
}

SharedBytes Workshop::link(Command command, const Command& options, const std::string& search_path,
                           bool calls_torch) const {
  const std::string own = library_directory().string();
  write_file(folder() / "exports.map", "{ global: graphopt_entry; local: *; };\n");
  command.insert(command.end(), {"-shared", "-o", "out.so"});
  command.insert(command.end(), objects_.begin(), objects_.end());
  // -Xlinker, unlike -Wl, does not split a path at its commas. A bundle overwrites the search path,
  // for which the extra slashes keep room.
  for (const std::string& option :
       Command{"--undefined=graphopt_entry", "--version-script=exports.map", "--no-undefined",
               "--as-needed", "--gc-sections", "-rpath", search_path + "/////"}) {
    command.insert(command.end(), {"-Xlinker", option});
  }
  command.push_back(own + "/libgraphopt_runtime.a");
  command.insert(command.end(), options.begin(), options.end());
  if (calls_torch)
    command.insert(command.end(),
                   {"-L" + own, "-lgraphopt_torch", "-Xlinker", "-rpath", "-Xlinker", own});
  try {
    run(command);
  } catch (const SystemError& error) {
    const std::string_view log = error.what();
    if (!has_users_code ||
        (log.find("undefined ref") == log.npos && log.find("multiple def") == log.npos))
      throw;
    fail("the kernels' files do not link: {}", log);
  }
  return map_file(folder() / "out.so");
}

}  // namespace graphopt
