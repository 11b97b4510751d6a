#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace graphopt {

// Bytes by key, in the user's cache folder. Without a folder that only the user can write to, or
// after any failure, it just has fewer entries.
class Cache {
 public:
  Cache();

  [[nodiscard]] std::optional<std::string> find(std::string_view key) const;
  void store(std::string_view key, std::string_view value) const;
  // Removes the folder's least recently used files, of any kind, until it is within its limit.
  void trim() const;

 private:
  [[nodiscard]] std::filesystem::path path_of(std::string_view key) const;

  std::filesystem::path folder_;  // empty if there is none
};

}  // namespace graphopt
