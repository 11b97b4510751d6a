#include "support/leftovers.h"

#include <semaphore.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <fstream>
#include <mutex>
#include <sstream>
#include <thread>
#include <utility>
#include <vector>

namespace graphopt {
namespace fs = std::filesystem;
namespace {

struct Registry {
  std::mutex mutex;
  Leftovers leftovers;
  bool should_watch = false;
};

// Never destroyed, since a signal may come while the program exits.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

std::atomic<int> caught_signal = 0;
sem_t signal_arrived;

std::vector<pid_t> children_of(pid_t parent) {
  std::vector<pid_t> children;
  std::error_code failure;
  for (fs::directory_iterator entry("/proc", failure);
       !failure && entry != fs::directory_iterator(); entry.increment(failure)) {
    // "ID (NAME) STATE PARENT ...", where the name may hold any character.
    std::string line;
    std::getline(std::ifstream(entry->path() / "stat"), line);
    pid_t id = 0;
    pid_t its_parent = 0;
    char state = 0;
    std::istringstream(line) >> id;
    std::istringstream(line.substr(line.rfind(')') + 1)) >> state >> its_parent;
    if (id > 0 && its_parent == parent) children.push_back(id);
  }
  return children;
}

// g++ passes no signal on to the programs that it runs. A process group of their own would reach
// them all, but would hide them from Ctrl-Z and from whoever kills this program's group.
void kill_with_descendants(pid_t process) {
  kill(process, SIGSTOP);  // so that it starts no more
  for (const pid_t child : children_of(process)) kill_with_descendants(child);
  kill(process, SIGKILL);
}

void clean_up_after_signal() {
  while (sem_wait(&signal_arrived) != 0) {
  }
  const std::scoped_lock lock(registry().mutex);
  const auto& [paths, processes] = registry().leftovers;
  for (const pid_t process : processes) kill_with_descendants(process);
  for (const pid_t process : processes) waitpid(process, nullptr, 0);
  for (const fs::path& path : paths) {
    // The other threads may add files to a folder until it is gone.
    std::error_code failure;
    do {
      fs::remove_all(path, failure);
    } while (failure == std::errc::directory_not_empty);
  }
  // A shell stops its script only if the command died of the signal.
  std::signal(caught_signal, SIG_DFL);
  std::raise(caught_signal);
  _exit(128 + caught_signal);  // A container's first process is immune to that.
}

void note_signal(int number) {
  caught_signal = number;
  sem_post(&signal_arrived);
}

void start_watching() {
  sem_init(&signal_arrived, 0, 0);
  std::thread(clean_up_after_signal).detach();
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGQUIT}) {
    struct sigaction action{};
    sigaction(number, nullptr, &action);
    if (action.sa_handler != SIG_DFL) continue;  // ignored, as under nohup
    action.sa_handler = note_signal;
    action.sa_flags = SA_RESTART;
    sigaction(number, &action, nullptr);
  }
}

}  // namespace

void clean_up_on_signals() { registry().should_watch = true; }

void with_leftovers(const std::function<void(Leftovers&)>& action) {
  // Going on would report the end of a compiler as its failure, or replace an output.
  while (caught_signal != 0) pause();
  const std::scoped_lock lock(registry().mutex);
  // Not sooner, because a second thread makes malloc and shared_ptr slower for all the passes.
  if (std::exchange(registry().should_watch, false)) start_watching();
  action(registry().leftovers);
}

}  // namespace graphopt
