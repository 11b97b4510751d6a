// The little of a 64-bit ELF library that linking, bundling and inspecting need.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace graphopt::elf {

// Whether it is named like "libm.so" or "libm.so.6".
bool is_named_as_shared(const std::filesystem::path& file);

// These throw an InputError for a damaged file.
std::optional<std::string_view> section(std::string_view image, std::string_view name);
std::vector<std::string> needed_libraries(std::string_view image);
// The name under which other libraries need this one, or empty if that is its file's.
std::string soname(std::string_view image);

// Replaces the folders in which the library and those that it loads are looked for. It does nothing
// if the library names none, or if there is no room.
void set_search_path(std::string& image, std::string_view path);

}  // namespace graphopt::elf
