#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace graphopt {

std::string describe_errno(int error);

// Owns an open file, or the -1 of a failure to open one. Its functions return errno, or 0.
class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  explicit operator bool() const { return number_ >= 0; }
  [[nodiscard]] int get() const { return number_; }

  [[nodiscard]] int read_rest(std::string& bytes, size_t most_bytes = SIZE_MAX) const;
  // A network file system may report a failed write only when the file is closed.
  [[nodiscard]] int write_and_close(std::string_view bytes);

 private:
  int number_;
};

}  // namespace graphopt
