// Safetensors files, as instances load and save them.
#pragma once

#include <dlpack/dlpack.h>

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/pages.h"

namespace graphopt::runtime {

// Row-major, and not always aligned.
struct FileTensor {
  std::optional<DLDataType> dtype;  // unless no graph can have it
  std::vector<int64_t> sizes;
  Pages data;  // holds the file's mapping
};

std::map<std::string, FileTensor> map_tensors(const std::filesystem::path& path);

// A new file gets at most the permissions `allowed`, and one that is replaced keeps its own.
void write_tensors(const std::filesystem::path& path,
                   const std::map<std::string, DLTensor>& tensors, std::filesystem::perms allowed);

}  // namespace graphopt::runtime
