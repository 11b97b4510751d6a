// Characters that word processors, web pages and chat programs put in place of ASCII. A reader
// cannot see the difference, so a message must name them.
#pragma once

#include <string>
#include <string_view>

namespace graphopt {

struct Lookalike {
  std::string_view spelling;  // in UTF-8
  const char* name;
  std::string_view ascii;  // what was meant; empty for an invisible character
};

// The one that `text` starts with, or null.
const Lookalike* lookalike_at(std::string_view text);

// An error message that names it, and says what to write instead.
std::string complaint_about(const Lookalike& lookalike);

}  // namespace graphopt
