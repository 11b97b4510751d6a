#include "codegen/native_files.h"

#include <algorithm>
#include <iomanip>
#include <map>
#include <set>
#include <sstream>

#include "support/cache.h"
#include "support/elf.h"
#include "support/format.h"

namespace graphopt {
namespace fs = std::filesystem;
namespace {

// The preprocessor's lines such as `# 1 "norm.h" 1`. The flag 3 marks a system header.
void add_included_files(const std::string& preprocessed, std::vector<fs::path>& files) {
  std::istringstream lines(preprocessed);
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with("# 1 \"/")) continue;
    std::istringstream marker(line.substr(line.find('"')));
    std::string name;
    std::string flags;
    std::getline(marker >> std::quoted(name), flags);
    const fs::path file = fs::path(name).lexically_normal();
    if (flags.find('3') == std::string::npos && fs::is_regular_file(file) &&
        std::ranges::count(files, file) == 0)
      files.push_back(file);
  }
}

class Gatherer {
 public:
  Gatherer(Workshop& workshop, const NativeCompilers& compilers, std::vector<fs::path>& files_read)
      : workshop_(workshop), compilers_(compilers), files_read_(files_read) {}

  void add(const NativeFunction& function) {
    for (const fs::path& file : function.files) {
      if (!symbols_.contains(file)) symbols_[file] = add_file(file);
    }
    for (const std::string& symbol : {function.symbol, function.prepare}) {
      if (!symbol.empty()) check_defined(symbol, function);
    }
  }

  Command options;

 private:
  std::string run(const Command& command, const fs::path& file) const {
    const auto [succeeded, output] = run_program(command, workshop_.folder());
    if (succeeded) return output;
    check_for_full_temporary_folder(output);
    fail("{} cannot be built into the library:\n{}", file.string(), output);
  }

  // Returns the functions that the file offers to others.
  std::set<std::string> add_file(const fs::path& file) {
    if (std::ranges::count(files_read_, file) == 0) files_read_.push_back(file);
    const std::string kind = file.extension();
    const bool is_shared = elf::is_named_as_shared(file);
    fs::path binary = file;
    if (is_shared) {
      for (const auto& [other, functions] : symbols_) {
        if (other != file && other.filename() == file.filename())
          fail("{} and {} are two libraries of one name", other.string(), file.string());
      }
      // One that only another of these needs is loaded too, since that may not find it by itself.
      for (const std::string& option :
           Command{"--push-state", "--no-as-needed", "-L" + file.parent_path().string(),
                   "-l:" + file.filename().string(), "--pop-state", "-rpath", file.parent_path()})
        options.insert(options.end(), {"-Xlinker", option});
    } else {
      if (kind != ".o" && kind != ".a") binary = compile(file);
      options.push_back(binary);
    }
    std::string lister = workshop_.run({host_compiler(), "-print-prog-name=nm"});
    lister.pop_back();
    std::istringstream lines(
        run({lister, "--portability", "--defined-only", is_shared ? "-D" : "-g", binary}, file));
    std::set<std::string> functions;
    for (std::string line; std::getline(lines, line);) {
      const size_t space = line.find(' ');
      if (space != std::string::npos && line.find_first_of("TWi", space) == space + 1)
        functions.insert(line.substr(0, line.find_first_of(" @")));
    }
    return functions;
  }

  [[nodiscard]] Command command_for(const fs::path& file) const {
    const std::string kind = file.extension();
    if (kind == ".cu" && compilers_.cuda.empty())
      fail("{} is for a GPU, but the target is the CPU", file.string());
    Command command = kind == ".cu" ? compilers_.cuda : compilers_.host;
    if (kind == ".c") {
      command.insert(command.end(), {"-x", "c", "-std=gnu17"});
    } else if (kind == ".cpp" || kind == ".cc" || kind == ".cxx" || kind == ".cu") {
      command.emplace_back("-std=c++20");
    } else {
      fail("{} is neither source (.c, .cpp, .cu), an object (.o, .a) nor a shared library (.so)",
           file.string());
    }
    // The library's bytes must not depend on where its sources were.
    if (kind != ".cu")
      command.push_back("-fmacro-prefix-map=" + file.parent_path().string() + "/=");
    command.insert(command.end(), {"-isystem", library_directory() / "graphopt/include", file});
    return command;
  }

  // Returns the object's name. The cache goes by the preprocessed text, so it sees each header.
  fs::path compile(const fs::path& file) {
    const fs::path object = fmt::format("native_{}.o", symbols_.size());
    const auto make = [&](const char* stage, const fs::path& output) {
      Command command = command_for(file);
      command.insert(command.end(), {stage, "-o", output});
      run(command, file);
      return read_file(workshop_.folder() / output);
    };
    const std::string text = make("-E", "native.i");
    add_included_files(text, files_read_);
    const Cache cache = Cache::of_user();
    const std::string key =
        fmt::format("{}{}\n{}", compilers_.identity, fmt::join(command_for(file), " "), text);
    if (const auto cached = cache.find(key)) {
      write_file(workshop_.folder() / object, *cached);
    } else if (const std::string bytes = make("-c", object); make("-E", "native.i") == text) {
      cache.store(key, bytes);  // unless the file was saved meanwhile
    }
    return object;
  }

  // The linker would take a missing one from any library that has the name, such as libm.
  void check_defined(const std::string& symbol, const NativeFunction& function) {
    const bool is_looked_up = elf::is_named_as_shared(function.files.front());
    const auto owner = std::ranges::find_if(function.files, [&](const fs::path& file) {
      const bool is_searched =
          is_looked_up ? file == function.files.front() : !elf::is_named_as_shared(file);
      return is_searched && symbols_.at(file).contains(symbol);
    });
    if (owner == function.files.end()) {
      fail(
          "{}: {} has no function '{}'\n  help: it must not be static, and in C++ it must be "
          "extern \"C\". A shared library that has it comes first",
          function.location, function.files.front().string(), symbol);
    }
    const fs::path& first = owners_.emplace(symbol, *owner).first->second;
    if (first != *owner) {
      fail("{}: both {} and {} have a function '{}'\n  help: give one of them another name",
           function.location, first.string(), owner->string(), symbol);
    }
  }

  Workshop& workshop_;
  const NativeCompilers& compilers_;
  std::vector<fs::path>& files_read_;
  std::map<fs::path, std::set<std::string>> symbols_;
  std::map<std::string, fs::path> owners_;
};

}  // namespace

Command add_native_files(Workshop& workshop, const Source& source, const NativeCompilers& compilers,
                         std::vector<fs::path>& files_read) {
  workshop.has_users_code = !source.natives.empty();
  Gatherer gatherer(workshop, compilers, files_read);
  for (const auto& function : source.natives) gatherer.add(*function);
  return std::move(gatherer.options);
}

}  // namespace graphopt
