#include "ir/lexer.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "support/encoding.h"
#include "support/format.h"
#include "support/lookalikes.h"

namespace graphopt {
namespace {

constexpr int kDeepestNesting = 200;

bool is_digit(char c) { return c >= '0' && c <= '9'; }

// Characters beyond ASCII belong to names, as in Python, unless they only look like ASCII.
size_t name_length(std::string_view text) {
  const auto is_name_letter = [](char c) {
    return is_digit(c) || c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') ||
           static_cast<uint8_t>(c) >= 0x80;
  };
  size_t length = 0;
  while (length < text.size() && is_name_letter(text[length]) &&
         lookalike_at(text.substr(length)) == nullptr)
    ++length;
  return length;
}

}  // namespace

bool is_name(std::string_view text) {
  return !text.empty() && !is_digit(text[0]) && name_length(text) == text.size();
}

Lexer::Lexer(std::string_view text, std::string file) : text_(text), file_(std::move(file)) {
  advance();
  token_.starts_line = true;
}

char Lexer::letter(size_t ahead) const {
  return position_ + ahead < text_.size() ? text_[position_ + ahead] : '\0';
}

Token Lexer::here() const {
  return {.line = line_, .column = static_cast<int>(position_ - line_start_) + 1};
}

void Lexer::refuse_lookalike() const {
  if (const Lookalike* found = lookalike_at(text_.substr(position_)))
    fail_at(here(), complaint_about(*found));
}

bool Lexer::skip_line_break() {
  if (letter() != '\n' && letter() != '\r') return false;
  position_ += letter() == '\r' && letter(1) == '\n' ? 2 : 1;
  line_start_ = position_;
  ++line_;
  return true;
}

void Lexer::skip_blanks() {
  while (letter() == ' ' || letter() == '\t') ++position_;
}

void Lexer::skip_continuation() {
  const Token backslash = here();
  ++position_;
  skip_blanks();
  refuse_lookalike();
  if (!skip_line_break() && position_ < text_.size())
    fail_at(backslash,
            "a backslash continues its line, so nothing may follow it, not even a comment");
  if (position_ == text_.size())
    fail_at(backslash, "the backslash has no next line to continue on");
}

bool Lexer::skip_space() {
  for (bool has_line_break = false;;) {
    skip_blanks();
    if (letter() == '#') position_ = std::min(text_.find_first_of("\r\n", position_), text_.size());
    if (letter() == '\\') {
      skip_continuation();
    } else if (skip_line_break()) {
      has_line_break = true;
    } else {
      return has_line_break;
    }
  }
}

void Lexer::scan_number() {
  const auto skip_digits = [&] {
    while (is_digit(letter())) ++position_;
  };
  token_.kind = Token::Kind::Integer;
  skip_digits();
  if (letter() == '.' && letter(1) != '.') {
    token_.kind = Token::Kind::Real;
    ++position_;
    skip_digits();
  }
  const size_t sign = letter(1) == '-' || letter(1) == '+' ? 1 : 0;
  if ((letter() == 'e' || letter() == 'E') && is_digit(letter(1 + sign))) {
    token_.kind = Token::Kind::Real;
    position_ += 1 + sign;
    skip_digits();
  }
}

void Lexer::scan_string() {
  token_.kind = Token::Kind::String;
  const std::string_view closer = text_.substr(position_++, 1);
  const Lookalike* false_closer = nullptr;
  while (letter() != closer[0]) {
    if (position_ >= text_.size() || letter() == '\n') {
      if (false_closer == nullptr) fail_at(token_, "the string is not closed");
      fail_at(token_, fmt::format("the string is not closed by {}\n  help: write {} in its place",
                                  false_closer->name, closer));
    }
    if (letter() == '\\') {
      scan_escape();
      continue;
    }
    const Lookalike* found = lookalike_at(text_.substr(position_));
    if (found != nullptr && found->ascii == closer) false_closer = found;
    token_.text += text_[position_++];
  }
  ++position_;
}

void Lexer::scan_escape() {
  ++position_;
  if (is_digit(letter()) && is_digit(letter(1)) && is_digit(letter(2))) {
    token_.text +=
        static_cast<char>(((letter() & 7) << 6) | ((letter(1) & 7) << 3) | (letter(2) & 7));
    position_ += 3;
  } else if (!skip_line_break() && position_ < text_.size()) {
    token_.text += letter() == 'n' ? '\n' : letter();
    ++position_;
  }
}

void Lexer::scan_token() {
  constexpr std::array kLongPunctuation = {"...", "//", "**", "==", "!=", "<=", ">=", "->", "::"};
  if (letter() == '"' || letter() == '\'') return scan_string();
  const size_t start = position_;
  if (is_digit(letter()) || (letter() == '.' && is_digit(letter(1)))) {
    scan_number();
  } else if (const size_t length = name_length(text_.substr(start))) {
    token_.kind = Token::Kind::Name;
    position_ += length;
  } else {
    refuse_lookalike();
    token_.kind = Token::Kind::Punctuation;
    const auto* found = std::ranges::find_if(
        kLongPunctuation, [&](const char* text) { return text_.substr(start).starts_with(text); });
    position_ += found == kLongPunctuation.end() ? 1 : std::string_view(*found).size();
  }
  token_.text = text_.substr(start, position_ - start);
}

void Lexer::advance() {
  const bool starts_line = skip_space();
  token_ = here();
  token_.starts_line = starts_line;
  const size_t start = position_;
  if (start == text_.size()) return;
  scan_token();
  const std::string_view on_this_line =
      text_.substr(0, position_).substr(std::max(start, line_start_));
  line_start_ += on_this_line.size() - count_characters(on_this_line);
}

Token Lexer::peek_second() const {
  Lexer ahead = *this;
  ahead.advance();
  return ahead.token_;
}

bool Lexer::at(std::string_view text) const {
  return token_.kind != Token::Kind::String && token_.text == text;
}

bool Lexer::accept(std::string_view text) {
  if (!at(text)) return false;
  advance();
  return true;
}

void Lexer::expect(std::string_view text) {
  if (!accept(text)) fail_expecting(fmt::format("'{}'", text));
}

Token Lexer::take() {
  Token token = token_;
  advance();
  return token;
}

std::string Lexer::take(Token::Kind kind, std::string_view what) {
  if (token_.kind != kind) fail_expecting(what);
  return take().text;
}

int64_t Lexer::take_integer() {
  const Token first = token_;
  std::string digits = accept("-") ? "-" : "";
  digits += take(Token::Kind::Integer, "an integer");
  int64_t value = 0;
  if (std::from_chars(digits.data(), digits.data() + digits.size(), value).ec != std::errc()) {
    fail_at(first, "the integer does not fit in 64 bits");
  }
  return value;
}

std::string Lexer::take_qualified_name() {
  std::string name = take(Token::Kind::Name, "a name");
  while (at(".") || at("::")) {
    name += take().text;
    name += take(Token::Kind::Name, "a name");
  }
  return name;
}

std::string Lexer::location(const Token& token) const {
  constexpr size_t kLongestQuote = 200;
  if (file_.empty()) return "in " + quote(text_.substr(0, kLongestQuote));
  return fmt::format("{}:{}:{}", file_, token.line, token.column);
}

void Lexer::fail_at(const Token& token, std::string_view message) const {
  fail("{}: {}", location(token), message);
}

void Lexer::fail_expecting(std::string_view what) const {
  fail_at(token_, fmt::format("expected {}, found {}", what,
                              at_end() ? std::string("the end") : quote(token_.text)));
}

Lexer::Nesting::Nesting(Lexer& lexer) : lexer_(lexer) {
  if (lexer.depth_ >= kDeepestNesting) {
    lexer.fail_at(lexer.token_, fmt::format("nested more than {} deep", kDeepestNesting));
  }
  ++lexer.depth_;
}

}  // namespace graphopt
