// Memory that comes straight from the system, and goes back to it.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

namespace graphopt::runtime {

using Pages = std::shared_ptr<std::byte>;

// Zeros, which take no memory until they are written.
Pages allocate_pages(size_t bytes);

struct MappedFile {
  Pages pages;  // read-only
  size_t bytes = 0;
};
MappedFile map_file(const std::string& path);

// Takes a part of a read-only mapping out of resident memory. Reading it brings it back.
void evict(std::span<const std::byte> mapped);

}  // namespace graphopt::runtime
