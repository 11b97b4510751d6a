// Each command takes main's arguments, and throws a graphopt::Error if it fails.
#pragma once

#include <CLI/CLI.hpp>
#include <optional>
#include <string>
#include <vector>

#include "graphopt/read.h"
#include "graphopt/rules.h"

namespace graphopt::cli {

void compile_command(int argc, char** argv);
void inspect_command(int argc, char** argv);
void bundle_command(int argc, char** argv);
void identify_command(int argc, char** argv);
void run_command(int argc, char** argv);
void ops_command(int argc, char** argv);
void setup_command(int argc, char** argv);

// False if it has only printed the help or the version.
bool parse(CLI::App& app, int argc, char** argv);
void add_repeatable(CLI::App& app, const char* name, const char* value,
                    std::vector<std::string>& list, const char* help);

// What it takes to read a graph.
struct InputFlags {
  std::vector<std::string> shapes;
  std::vector<std::string> rule_files;
  std::vector<std::string> plugins;

  void declare(CLI::App& app);
  [[nodiscard]] std::vector<ShapeHint> hints() const;
  [[nodiscard]] std::optional<RuleSet> load_rules() const;
};

}  // namespace graphopt::cli
