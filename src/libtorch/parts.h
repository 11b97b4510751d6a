// The parts that must match the installed PyTorch, built when they are first needed and then kept.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "graphopt/abi.h"
#include "libtorch/recipes.h"

namespace graphopt::libtorch {

// The bytes of each part's shared library. Those that are missing are built side by side, with
// progress on standard error, and cached. If another process is at that already, this one waits.
std::vector<std::string> obtain(const std::vector<Part>& parts);

// Keeps the parts with the installation, for all of its users. If this user cannot write there,
// they go to the cache. Returns the folder.
std::filesystem::path install(const std::vector<Part>& parts);

// A function of the bridge or of the readers, which stay loaded.
void* bridge_function(const char* name);
void* readers_function(const char* name);

}  // namespace graphopt::libtorch

// For libgraphopt_torch.so. On failure it returns null, and fills in `error`.
extern "C" void* graphopt_bridge_function(const char* name, graphopt_error* error);
