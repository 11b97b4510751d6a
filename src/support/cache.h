#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "support/descriptor.h"

namespace graphopt {

// Bytes by key, in a folder that processes share. After any failure it just has fewer entries.
class Cache {
 public:
  // The user's cache, or a subfolder of it that is trimmed by itself. It holds code that will run,
  // so it stays empty unless only the user can write there.
  static Cache of_user(const std::string& subfolder = "");
  // A folder that is trusted as it is.
  explicit Cache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  // Why there is no folder, if there is none.
  [[nodiscard]] const std::string& fault() const { return fault_; }

  [[nodiscard]] std::optional<std::string> find(std::string_view key) const;
  void store(std::string_view key, std::string_view value) const;
  // Removes the least recently used files until the folder is within the limit.
  void trim(uintmax_t most_bytes = chosen_limit()) const;
  // Other callers wait until the result is destroyed, or its process ends.
  [[nodiscard]] Descriptor lock(const std::function<void()>& before_waiting) const;

 private:
  static uintmax_t chosen_limit();
  [[nodiscard]] std::filesystem::path path_of(std::string_view key) const;

  std::filesystem::path folder_;  // empty if there is none
  std::string fault_;
};

}  // namespace graphopt
