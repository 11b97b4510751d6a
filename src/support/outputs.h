// Writing the files that the user named. "-" is standard output.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace graphopt {

// Whether it is "-", a pipe, a device or a name such as /dev/stdout. Those are written in place.
bool is_stream(const std::filesystem::path& path);

// Throws if an output cannot be written, or is the same file as an input or another output.
void check_outputs(const std::vector<std::filesystem::path>& outputs,
                   const std::vector<std::filesystem::path>& inputs);

struct OutputFile {
  std::filesystem::path path;
  std::string_view bytes;
  // A file that exists keeps its permissions, so these two are for a new one.
  bool executable = false;
  std::vector<std::filesystem::path> as_private_as;
};

// Replaces all of the files whole, or none.
void replace_files(const std::vector<OutputFile>& files);

}  // namespace graphopt
