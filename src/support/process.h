#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>
#include <vector>

namespace graphopt {

// A program started without a shell, in `folder`, with its output going to the file `log` there.
class Process {
 public:
  Process(std::vector<std::string> command, const std::filesystem::path& folder,
          const std::string& log);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() { wait(); }

  // Zero if it succeeded.
  int wait();
  [[nodiscard]] std::string output() const;

 private:
  std::filesystem::path log_;
  pid_t id_ = 0;
  int status_ = 0;
};

}  // namespace graphopt
