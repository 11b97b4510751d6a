#include "terminal.h"

#include <unistd.h>

#include <filesystem>
#include <iostream>
#include <utility>

#include "support/environment.h"
#include "support/format.h"

namespace graphopt::cli {
namespace {

bool is_terminal() { return isatty(STDERR_FILENO) == 1 && environment_variable("TERM") != "dumb"; }

std::string styled(std::string_view text, const char* style) {
  if (!is_terminal() || !environment_variable("NO_COLOR").empty()) return std::string(text);
  return fmt::format("\033[{}m{}\033[0m", style, text);
}

bool has_line(std::string_view context) {
  const size_t last = context.find_last_not_of("0123456789");
  return last != std::string_view::npos && last > 0 && last + 1 < context.size() &&
         context[last] == ':';
}

// A message is contexts and then a sentence, with ": " between them. This takes out the first
// context that is a line of a file, or else a file that it starts with.
std::string take_location(std::string& message) {
  const size_t line_end = message.find('\n');
  std::pair<size_t, size_t> found;
  for (size_t start = 0, end = 0; (end = message.find(": ", start)) < line_end; start = end + 2) {
    const std::string context = message.substr(start, end - start);
    std::error_code missing;
    const bool is_file =
        start == 0 && (context == "<stdin>" || std::filesystem::exists(context, missing));
    if (is_file || has_line(context)) found = {start, end - start};
    if (has_line(context)) break;
  }
  const std::string location = message.substr(found.first, found.second);
  if (!location.empty()) message.erase(found.first, found.second + 2);
  return location;
}

std::string with_styled_labels(std::string message) {
  for (const std::string label : {"help:", "note:"}) {
    const std::string bright = styled(label, "1;36");
    for (size_t at = 0; (at = message.find("\n  " + label, at)) != std::string::npos;
         at += bright.size())
      message.replace(at + 3, label.size(), bright);
  }
  return message;
}

bool has_progress = false;

}  // namespace

int report_failure(ErrorKind kind, std::string_view message) {
  clear_progress();
  std::string text(message);
  if (kind == ErrorKind::Internal)
    text += "\n  note: this is a bug in graphopt; please report it with the input";
  if (const std::string location = take_location(text); !location.empty())
    std::cerr << styled(location + ":", "1") << ' ';
  std::cerr << styled("error:", "1;31") << ' ' << with_styled_labels(text) << '\n';
  return static_cast<int>(kind);
}

void report_warning(const std::string& file, std::string_view message) {
  clear_progress();
  std::cerr << styled(file + ":", "1") << ' ' << styled("warning:", "1;35") << ' ' << message
            << '\n';
}

void show_progress(std::string_view stage, int done, int total) {
  constexpr int kBarWidth = 24;
  if (!is_terminal()) return;
  has_progress = true;
  std::string bar;
  if (total > 0) {
    const int filled = kBarWidth * done / total;
    bar = fmt::format(" [{}{}] {}/{}", std::string(filled, '#'),
                      std::string(kBarWidth - filled, '.'), done, total);
  }
  std::cerr << "\r\033[K" << stage << bar << std::flush;
}

void clear_progress() {
  if (std::exchange(has_progress, false)) std::cerr << "\r\033[K" << std::flush;
}

}  // namespace graphopt::cli
