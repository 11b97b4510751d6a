#include "support/lookalikes.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "support/format.h"

namespace graphopt {
namespace {

constexpr auto kLookalikes = std::to_array<Lookalike>({
    {"\u00A0", "a no-break space (U+00A0)", " "},
    {"\u2000", "an en quad (U+2000)", " "},
    {"\u2001", "an em quad (U+2001)", " "},
    {"\u2002", "an en space (U+2002)", " "},
    {"\u2003", "an em space (U+2003)", " "},
    {"\u2004", "a three-per-em space (U+2004)", " "},
    {"\u2005", "a four-per-em space (U+2005)", " "},
    {"\u2006", "a six-per-em space (U+2006)", " "},
    {"\u2007", "a figure space (U+2007)", " "},
    {"\u2008", "a punctuation space (U+2008)", " "},
    {"\u2009", "a thin space (U+2009)", " "},
    {"\u200A", "a hair space (U+200A)", " "},
    {"\u202F", "a narrow no-break space (U+202F)", " "},
    {"\u205F", "a medium mathematical space (U+205F)", " "},
    {"\u3000", "an ideographic space (U+3000)", " "},
    {"\u0085", "a next-line character (U+0085)", "\n"},
    {"\u2028", "a line separator (U+2028)", "\n"},
    {"\u2029", "a paragraph separator (U+2029)", "\n"},
    {"\u00AD", "a soft hyphen (U+00AD)", ""},
    {"\u200B", "a zero width space (U+200B)", ""},
    {"\u200C", "a zero width non-joiner (U+200C)", ""},
    {"\u200D", "a zero width joiner (U+200D)", ""},
    {"\u200E", "a left-to-right mark (U+200E)", ""},
    {"\u200F", "a right-to-left mark (U+200F)", ""},
    {"\u2060", "a word joiner (U+2060)", ""},
    {"\uFEFF", "a byte-order mark (U+FEFF)", ""},
    {"\u2018", "a curly quote (U+2018)", "'"},
    {"\u2019", "a curly quote (U+2019)", "'"},
    {"\u201A", "a curly quote (U+201A)", "'"},
    {"\u201C", "a curly quote (U+201C)", "\""},
    {"\u201D", "a curly quote (U+201D)", "\""},
    {"\u201E", "a curly quote (U+201E)", "\""},
    {"\u00AB", "a guillemet (U+00AB)", "\""},
    {"\u00BB", "a guillemet (U+00BB)", "\""},
    {"\u2010", "a typographic hyphen (U+2010)", "-"},
    {"\u2011", "a non-breaking hyphen (U+2011)", "-"},
    {"\u2012", "a figure dash (U+2012)", "-"},
    {"\u2013", "an en dash (U+2013)", "-"},
    {"\u2014", "an em dash (U+2014)", "-"},
    {"\u2212", "a typographic minus sign (U+2212)", "-"},
    {"\u00D7", "a multiplication sign (U+00D7)", "*"},
    {"\u2217", "an asterisk operator (U+2217)", "*"},
    {"\u2026", "an ellipsis (U+2026)", "..."},
    {"\u2192", "an arrow (U+2192)", "->"},
    {"\u2260", "a not-equal sign (U+2260)", "!="},
    {"\u2264", "a less-or-equal sign (U+2264)", "<="},
    {"\u2265", "a greater-or-equal sign (U+2265)", ">="},
    {"\uFF08", "a fullwidth left parenthesis (U+FF08)", "("},
    {"\uFF09", "a fullwidth right parenthesis (U+FF09)", ")"},
    {"\uFF0C", "a fullwidth comma (U+FF0C)", ","},
    {"\uFF1A", "a fullwidth colon (U+FF1A)", ":"},
});

}  // namespace

const Lookalike* lookalike_at(std::string_view text) {
  if (text.empty() || static_cast<uint8_t>(text.front()) < 0x80) return nullptr;
  const auto* found = std::ranges::find_if(
      kLookalikes, [&](const Lookalike& each) { return text.starts_with(each.spelling); });
  return found != kLookalikes.end() ? found : nullptr;
}

std::string complaint_about(const Lookalike& lookalike) {
  std::string cure = fmt::format("write {} in its place", lookalike.ascii);
  if (lookalike.ascii.empty()) cure = "it is invisible; delete it";
  if (lookalike.ascii == " ") cure = "write an ordinary space in its place";
  if (lookalike.ascii == "\n") cure = "write an ordinary line break in its place";
  return fmt::format("{} cannot stand here\n  help: {}", lookalike.name, cure);
}

}  // namespace graphopt
