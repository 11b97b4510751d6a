#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace graphopt {

using Command = std::vector<std::string>;

// The C++ compiler: $GRAPHOPT_CXX, or else the one that built graphopt, or else g++.
std::string host_compiler();

// The file that running `name` would start, or an empty path.
std::filesystem::path find_program(const std::string& name);

struct Finished {
  bool succeeded = false;
  std::string output;  // both standard output and standard error
};

// Runs a program without a shell in `folder`, where its temporary files go too.
Finished run_program(Command command, const std::filesystem::path& folder);

}  // namespace graphopt
