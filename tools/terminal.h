// What the command line says on standard error.
#pragma once

#include <string>
#include <string_view>

#include "graphopt/error.h"

namespace graphopt::cli {

// Prints "file:line: error: ...", and returns the exit status.
int report_failure(ErrorKind kind, std::string_view message);

// Prints "file: warning: ...", even with --quiet.
void report_warning(const std::string& file, std::string_view message);

// One line that rewrites itself, on a terminal only.
void show_progress(std::string_view stage, int done, int total);
void clear_progress();

}  // namespace graphopt::cli
