#include "deploy/depfile.h"

#include <algorithm>
#include <optional>

#include "support/encoding.h"
#include "support/format.h"
#include "support/outputs.h"

namespace graphopt {
namespace fs = std::filesystem;
namespace {

enum class Place : uint8_t { Target, Input };

// Nothing, if the tool has no way to spell the path.
using Spelling = std::optional<std::string>;

bool has_any(std::string_view text, std::string_view letters) {
  return text.find_first_of(letters) != std::string_view::npos;
}

// Neither tool can spell a control character, nor a backslash or an ending that it takes for
// syntax.
bool is_beyond_both(std::string_view path) {
  for (size_t at = 0; at < path.size(); ++at) {
    if (static_cast<uint8_t>(path[at]) < ' ' || path[at] == '\x7f') return true;
    if (path[at] == '\\' && has_any(path.substr(at + 1, 1), "\\#:$%=;|")) return true;
  }
  return has_any(path.substr(path.size() - 1), "\\: ");
}

// As both tools read it.
std::string escaped(std::string_view path, size_t at) {
  const char letter = path[at];
  if (letter == ' ' && at > 0 && path[at - 1] == '\\') return "\\\\ ";
  if (letter == ' ' || letter == '#' || letter == ':') return {'\\', letter};
  return letter == '$' ? "$$" : std::string(1, letter);
}

Spelling for_ninja(std::string_view path) {
  if (is_beyond_both(path) || has_any(path, ";|*<>^`")) return std::nullopt;  // These end a name.
  std::string text;
  for (size_t at = 0; at < path.size(); ++at) text += escaped(path, at);
  return text;
}

Spelling for_make(std::string_view path, Place place) {
  const bool is_archive_member = path.ends_with(')') && has_any(path, "(");
  const bool has_escaped_wildcards = has_any(path, "\\") && has_any(path, "*?[");
  if (is_beyond_both(path) || is_archive_member || has_escaped_wildcards || path.starts_with('~') ||
      (place == Place::Target && path.ends_with('&')))
    return std::nullopt;
  std::string text;
  for (size_t at = 0; at < path.size(); ++at) {
    const char letter = path[at];
    if (letter == '=' && place == Place::Target) {
      text += "$(strip =)";  // which would otherwise make the line an assignment
    } else if (letter == ';') {
      text += "$(strip \\;)";
    } else if (letter == (place == Place::Target ? '%' : '|')) {
      text += {'\\', letter};
    } else {
      text += escaped(path, at);
    }
  }
  return text;
}

Spelling spell(const std::string& path, Place place, BuildTool tool) {
  if (tool == BuildTool::Make) return for_make(path, place);
  const Spelling spelling = for_ninja(path);
  return tool == BuildTool::Ninja || spelling == for_make(path, place) ? spelling : std::nullopt;
}

std::string spell_or_fail(const std::string& path, Place place, BuildTool tool) {
  if (const Spelling spelling = spell(path, place, tool)) return *spelling;
  std::string help = "rename it, or reach it through a symbolic link with a plainer name";
  if (for_make(path, place)) help += "\n  help: for make, add --depfile-for make";
  if (for_ninja(path)) help += "\n  help: for ninja, add --depfile-for ninja";
  fail("a depfile cannot name {} so that {} would read it\n  help: {}", quote(path),
       tool == BuildTool::Either ? "both make and ninja"
       : tool == BuildTool::Make ? "make"
                                 : "ninja",
       help);
}

// ninja drops "x/.." without asking whether x is a link, so that is resolved here.
fs::path absolute_name(const fs::path& input) {
  const fs::path path = fs::absolute(input);
  if (std::ranges::count(path, fs::path("..")) == 0) return path.lexically_normal();
  return fs::weakly_canonical(path.parent_path()) / path.filename();
}

}  // namespace

std::string to_depfile(const fs::path& output, const std::vector<fs::path>& inputs,
                       BuildTool tool) {
  std::vector<std::string> names;
  for (const fs::path& input : inputs) {
    if (is_stream(input)) continue;
    // Absolute if it can be, since the build tool may run in another folder.
    const Spelling absolute = spell(absolute_name(input), Place::Input, tool);
    names.push_back(absolute ? *absolute : spell_or_fail(input, Place::Input, tool));
  }
  // With "=" in the first name, make would read an assignment. It expands this word to nothing, and
  // ninja skips it.
  if (tool != BuildTool::Ninja && !names.empty() && has_any(names[0], "="))
    names.insert(names.begin(), "$^");
  return fmt::format("{}: \\\n  {}\n", spell_or_fail(output, Place::Target, tool),
                     fmt::join(names, " \\\n  "));
}

}  // namespace graphopt
