#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace graphopt {

enum class BuildTool : uint8_t { Either, Make, Ninja };

// The rule that `output` depends on `inputs`, less those that are streams. It throws an InputError
// for a path that `tool` would misread.
std::string to_depfile(const std::filesystem::path& output,
                       const std::vector<std::filesystem::path>& inputs, BuildTool tool);

}  // namespace graphopt
