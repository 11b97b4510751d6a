// Brings the files that hold users' kernels into a library.
#pragma once

#include <filesystem>
#include <vector>

#include "codegen/building.h"

namespace graphopt {

struct NativeCompilers {
  Command host;          // for C and C++
  Command cuda;          // empty unless the library is for a GPU
  std::string identity;  // as Workshop::compile takes it
};

// Compiles the sources among them. Returns what the linker needs, and adds to `files_read` all that
// this depends on but the system's headers. A fault in a user's file is an InputError.
Command add_native_files(Workshop& workshop, const Source& source, const NativeCompilers& compilers,
                         std::vector<std::filesystem::path>& files_read);

}  // namespace graphopt
