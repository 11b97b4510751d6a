// The steps from source to a library that every toolchain shares.
#pragma once

#include <filesystem>

#include "codegen/backend.h"
#include "support/files.h"
#include "support/process.h"

namespace graphopt {

struct Unit {
  std::string text;
  Command command;          // to which "-c FILE.cpp -o FILE.o" is added
  bool takes_long = false;  // however short its text is
};

// A folder in which one library is built.
class Workshop {
 public:
  [[nodiscard]] const std::filesystem::path& folder() const { return folder_.path(); }

  // Returns what it printed, or throws a SystemError.
  std::string run(const Command& command) const;
  // Compiles the units that the cache lacks, the longest first, and one on each core at a time.
  // `identity` is all else that decides an object file's bytes.
  void compile(const std::vector<Unit>& units, const std::string& identity,
               const Progress& progress);
  void add_weights(const std::vector<Input>& inputs);
  // `command` is given the objects, the runtime, and then `options`. A bundle can replace
  // `search_path`.
  SharedBytes link(Command command, const Command& options, const std::string& search_path,
                   bool calls_torch) const;

  bool has_users_code = false;  // If so, a name that is missing or doubled is the user's fault.

 private:
  TemporaryDirectory folder_;
  std::vector<std::string> objects_;
};

}  // namespace graphopt
