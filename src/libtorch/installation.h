// The PyTorch on this machine. graphopt is built without one, and looks for it as it runs.
#pragma once

#include <compare>
#include <filesystem>
#include <optional>
#include <string>

namespace graphopt::libtorch {

struct Release {
  int major = 0;
  int minor = 0;
  auto operator<=>(const Release&) const = default;
};

// python/graphopt/_version.py has the same two.
inline constexpr Release kOldestSupported = {2, 11};
inline constexpr Release kNewestTried = {2, 16};

struct Installation {
  std::filesystem::path folder;  // which holds lib/ and include/
  Release release;
  std::string version;  // such as "2.14.1"

  [[nodiscard]] std::filesystem::path library(const std::string& name) const {
    return folder / "lib" / ("lib" + name + ".so");
  }
};

// In order: the one that this process has loaded, $GRAPHOPT_TORCH, the one beside graphopt's wheel,
// the one that CMake found, and that of the python3 on PATH. The answer is kept.
const std::optional<Installation>& find();

// Throws a SystemError if there is none, or if it is too old.
const Installation& require();

// Whether this process has libtorch in it already.
bool is_loaded();

// Whether CMake found this very one, and so built any parts that it did for it.
bool was_configured(const Installation& torch);

}  // namespace graphopt::libtorch
