// Sums a sequence of strings up in 16 hexadecimal digits, for a weights file's id and checksum.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace graphopt {

// What graphopt writes: the XXH3 of the parts' XXH3s.
class Digest {
 public:
  void add(std::string_view part);
  [[nodiscard]] std::string text() const;

 private:
  std::string hashes_;
};

// What the weights files of the first release hold. They open without it, since a graph's id is
// only compared with the file's. It is needed to tell that such a file is unedited, and may be
// replaced.
class MurmurDigest {
 public:
  void add(std::string_view part);
  [[nodiscard]] std::string text() const;

 private:
  uint64_t state_ = 0;
};

}  // namespace graphopt
