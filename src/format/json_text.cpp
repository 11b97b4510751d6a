#include "format/json_text.h"

#include <algorithm>

#include "support/format.h"
#include "support/lookalikes.h"

namespace graphopt {
namespace {

constexpr int kDeepestNesting = 200;

// Replaces Python's bare NaN and Infinity, which JSON lacks, by {"float":"nan"} and the like. It
// also limits the depth: the library can do that only through a callback, which takes time
// quadratic in an array's length.
std::string standardized(std::string_view text) {
  std::string result;
  size_t copied = 0;
  int depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') in_string = !in_string;
    if (in_string) {
      if (letter == '\\') ++at;
    } else if (letter == ']' || letter == '}') {
      --depth;
    } else if ((letter == '[' || letter == '{') && ++depth > kDeepestNesting) {
      fail("the JSON is nested more than {} deep", kDeepestNesting);
    } else if (letter == 'N' || letter == 'I' || letter == '-') {
      for (const auto& [word, name] : {std::pair<std::string_view, const char*>("NaN", "nan"),
                                       {"Infinity", "inf"},
                                       {"-Infinity", "-inf"}}) {
        if (at < copied || !text.substr(at).starts_with(word)) continue;
        result += fmt::format(R"({}{{"float":"{}"}})", text.substr(copied, at - copied), name);
        copied = at + word.size();
      }
    }
  }
  return result.append(text.substr(copied));
}

// Without the error code in brackets that the library starts with.
std::string message_of(const Json::exception& error) {
  constexpr size_t kLongestMessage = 300;  // it quotes the token, which may be a whole constant
  const std::string_view message = error.what();
  return std::string(message.substr(message.find("] ") + 2, kLongestMessage));
}

}  // namespace

Json parse_document(std::string_view text) {
  const std::string standard = standardized(text);
  try {
    return Json::parse(standard);
  } catch (const Json::parse_error& error) {
    std::string message = message_of(error);
    // `byte` counts from 1, and is past the end if the text is cut short.
    const size_t at = std::min(error.byte - 1, standard.size());
    if (const Lookalike* found = lookalike_at(std::string_view(standard).substr(at)))
      message = message.substr(0, message.find(": ")) + ": " + complaint_about(*found);
    fail("this is not valid JSON: {}", message);
  } catch (const Json::exception& error) {
    fail("this is not valid JSON: {}", message_of(error));
  }
}

int line_of(std::string_view text, const std::vector<std::string>& path) {
  size_t found = 0;
  size_t matched = 0;       // steps of the path
  std::vector<int> counts;  // of the elements so far in each open array; -1 for an object
  const auto enter = [&](std::string_view step, size_t at) {
    if (matched == path.size() || counts.size() != matched + 1 || step != path[matched]) return;
    found = text.find_first_not_of(" \t\r\n", at);
    ++matched;
  };
  for (size_t at = 0; at < text.size() && matched < path.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') {
      const size_t start = at;
      for (++at; at < text.size() && text[at] != '"';) at += text[at] == '\\' ? 2 : 1;
      const size_t next = text.find_first_not_of(" \t\r\n", at + 1);
      if (next < text.size() && text[next] == ':')
        enter(text.substr(start + 1, at - start - 1), start);
    } else if (letter == '{' || letter == '[') {
      counts.push_back(letter == '[' ? 0 : -1);
    } else if ((letter == '}' || letter == ']') && !counts.empty()) {
      counts.pop_back();
      if (counts.size() <= matched && matched > 0) break;
    }
    if ((letter == '[' || letter == ',') && !counts.empty() && counts.back() >= 0)
      enter(std::to_string(counts.back()++), at + 1);
  }
  return 1 + static_cast<int>(std::ranges::count(text.substr(0, found), '\n'));
}

}  // namespace graphopt
