#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace graphopt {

struct Finished {
  bool succeeded = false;
  std::string output;  // both standard output and standard error
};

// Runs a program without a shell in `folder`, where its temporary files go too.
Finished run_program(std::vector<std::string> command, const std::filesystem::path& folder);

}  // namespace graphopt
