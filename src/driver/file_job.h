// A compilation from files to files.
#pragma once

#include <filesystem>
#include <vector>

#include "deploy/depfile.h"
#include "graphopt/compile.h"

namespace graphopt {

struct EntryFile {
  std::string name;
  std::filesystem::path path;
};

struct FileJob {
  std::vector<EntryFile> entries;
  std::vector<std::filesystem::path> other_inputs;  // what the options were read from
  std::filesystem::path output;
  std::vector<std::filesystem::path> reports;  // pages or JSON, by their extensions
  std::filesystem::path depfile;               // or empty
  BuildTool depfile_for = BuildTool::Either;
  bool has_weights_beside = false;  // also for a library
};

// Checks every output before the work, and replaces them together after it. If a budget fails,
// only the reports are written.
Report compile_files(const FileJob& job, CompileOptions options);

}  // namespace graphopt
