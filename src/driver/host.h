// The Python process that started this one, which has the passes, ops and derivatives that were
// written in Python. Each question and each answer is a line of JSON on one socket.
#pragma once

#include <cstdio>
#include <map>
#include <memory>
#include <string>

#include "format/json_args.h"
#include "graphopt/rules.h"

namespace graphopt {

class Host {
 public:
  explicit Host(int socket);

  // These stay valid while the host is.
  RuleSet::Pass pass(const std::string& name);
  Derivative derivative();
  // See CompileOptions::run_library.
  std::vector<std::string> run_library(const std::string& library);

  // If so, the result depends on code that no cache can see.
  [[nodiscard]] bool was_asked() const { return was_asked_; }

 private:
  Json ask(const Json& question);
  const Graph& pair_for(const Derivation& derivation);

  std::unique_ptr<std::FILE, int (*)(std::FILE*)> stream_;
  bool was_asked_ = false;
  std::map<std::string, std::unique_ptr<Graph>> pairs_;  // by question
};

}  // namespace graphopt
