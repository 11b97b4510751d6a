// What a signal must not leave behind.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <functional>
#include <set>

namespace graphopt {

struct Leftovers {
  std::set<std::filesystem::path> paths;  // temporary files and folders
  std::set<pid_t> processes;
};

// From now on SIGINT, SIGTERM, SIGHUP and SIGQUIT end the listed processes and remove the listed
// paths before they end the program. Only a program's main may ask for this.
void clean_up_on_signals();

// Runs `action`, which makes or removes something and updates the list. The cleanup comes wholly
// before or after it.
void with_leftovers(const std::function<void(Leftovers&)>& action);

}  // namespace graphopt
