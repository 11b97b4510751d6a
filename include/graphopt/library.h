// Looking into graphs and compiled libraries, and taking those elsewhere. See docs/deploy.md.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "graphopt/read.h"

namespace graphopt {

/// Describes a compiled library, without loading it, or any graph that read_graph reads, as JSON.
std::string inspect(const std::filesystem::path& file, const ReadOptions& options = {},
                    std::shared_ptr<OpTable> ops = standard_ops());
/// The same description for people.
std::string summarize_inspection(const std::string& json);

/// Makes `folder`, which must not have anything else in it, with the library, all that it loads
/// but the C library, and the C headers. `extras` are further libraries, such as those that
/// register its custom ops. Returns the files that it wrote.
std::vector<std::filesystem::path> bundle(const std::filesystem::path& library,
                                          const std::filesystem::path& folder,
                                          const std::vector<std::filesystem::path>& extras = {});

/// The built-in ops, and how each is compiled, as a Markdown page.
std::string list_ops();

}  // namespace graphopt
