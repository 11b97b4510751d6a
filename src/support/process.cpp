#include "support/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <sstream>

#include "support/descriptor.h"
#include "support/environment.h"
#include "support/format.h"
#include "support/leftovers.h"

namespace graphopt {
namespace fs = std::filesystem;
namespace {

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

// Messages are in English, so that callers can recognize them.
std::vector<std::string> environment_for(const fs::path& folder) {
  std::vector<std::string> settings = {"TMPDIR=" + fs::absolute(folder).string(), "LANGUAGE=C"};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view setting = *entry;
    if (!setting.starts_with("TMPDIR=") && !setting.starts_with("LANGUAGE="))
      settings.emplace_back(setting);
  }
  return settings;
}

pid_t start(std::vector<std::string>& command, const fs::path& folder, const Descriptor& output) {
  std::vector<std::string> environment = environment_for(folder);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addchdir_np(&actions, folder.c_str());
  pid_t id = 0;
  int error = 0;
  with_leftovers([&](Leftovers& leftovers) {
    error = posix_spawnp(&id, command[0].c_str(), &actions, nullptr, pointers_to(command).data(),
                         pointers_to(environment).data());
    if (error == 0) leftovers.processes.insert(id);
  });
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail<SystemError>("cannot run {}: {}", command[0], describe_errno(error));
  return id;
}

// The process is reaped only as it leaves the list, so that no other can have its id there.
bool wait_for_success(pid_t id) {
  siginfo_t ending{};
  while (waitid(P_PID, id, &ending, WEXITED | WNOWAIT) != 0 && errno == EINTR) {
  }
  with_leftovers([&](Leftovers& leftovers) {
    waitpid(id, nullptr, 0);
    leftovers.processes.erase(id);
  });
  return ending.si_status == 0;
}

}  // namespace

std::string host_compiler() {
  if (std::string chosen = environment_variable("GRAPHOPT_CXX"); !chosen.empty()) return chosen;
  std::error_code missing;
  return fs::exists(GRAPHOPT_DEFAULT_CXX, missing) ? GRAPHOPT_DEFAULT_CXX : "g++";
}

fs::path find_program(const std::string& name) {
  std::vector<fs::path> places = {name};
  if (name.find('/') == std::string::npos) {
    places.clear();
    std::istringstream folders(environment_variable("PATH"));
    for (std::string folder; std::getline(folders, folder, ':');) {
      if (!folder.empty()) places.push_back(fs::path(folder) / name);
    }
  }
  for (const fs::path& place : places) {
    std::error_code missing;
    if (fs::is_regular_file(place, missing) && access(place.c_str(), X_OK) == 0)
      return fs::absolute(place);
  }
  return {};
}

Finished run_program(Command command, const fs::path& folder) {
  if (command[0].find('/') != std::string::npos) command[0] = fs::absolute(command[0]);
  // In memory, where a complaint about a full disk still fits.
  const Descriptor output(memfd_create("output", MFD_CLOEXEC));
  if (!output) fail<SystemError>("cannot run {}: {}", command[0], describe_errno(errno));
  Finished finished{.succeeded = wait_for_success(start(command, folder, output))};
  lseek(output.get(), 0, SEEK_SET);
  if (const int error = output.read_rest(finished.output))
    fail<SystemError>("cannot read what {} printed: {}", command[0], describe_errno(error));
  return finished;
}

}  // namespace graphopt
