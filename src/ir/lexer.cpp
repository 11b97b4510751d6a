#include "ir/lexer.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "support/encoding.h"
#include "support/format.h"

namespace graphopt {
namespace {

constexpr int kDeepestNesting = 200;

bool is_digit(char c) { return c >= '0' && c <= '9'; }

// Bytes beyond ASCII belong to names, as Python allows them there.
bool is_name_letter(char c) {
  return is_digit(c) || c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') ||
         static_cast<uint8_t>(c) >= 0x80;
}

}  // namespace

bool is_name(std::string_view text) {
  return !text.empty() && !is_digit(text[0]) && std::ranges::all_of(text, is_name_letter);
}

Lexer::Lexer(std::string_view text, std::string file) : text_(text), file_(std::move(file)) {
  advance();
  token_.starts_line = true;
}

char Lexer::letter(size_t ahead) const {
  return position_ + ahead < text_.size() ? text_[position_ + ahead] : '\0';
}

void Lexer::skip_space() {
  for (;; ++position_) {
    if (letter() == '#') position_ = std::min(text_.find_first_of("\r\n", position_), text_.size());
    if (letter() == '\n' || (letter() == '\r' && letter(1) != '\n')) {
      ++line_;
      line_start_ = position_ + 1;
    } else if (letter() != ' ' && letter() != '\t' && letter() != '\r') {
      return;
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
  const char closer = text_[position_++];
  for (; letter() != closer; ++position_) {
    if (position_ >= text_.size() || letter() == '\n') fail_at(token_, "the string is not closed");
    if (letter() != '\\') {
      token_.text += letter();
    } else if (is_digit(letter(1)) && is_digit(letter(2)) && is_digit(letter(3))) {
      token_.text +=
          static_cast<char>(((letter(1) & 7) << 6) | ((letter(2) & 7) << 3) | (letter(3) & 7));
      position_ += 3;
    } else {
      ++position_;
      token_.text += letter() == 'n' ? '\n' : letter();
    }
  }
  ++position_;
}

void Lexer::advance() {
  constexpr std::array kLongPunctuation = {"...", "//", "**", "==", "!=", "<=", ">=", "->", "::"};
  const int previous_line = line_;
  skip_space();
  token_ = {.line = line_,
            .column = static_cast<int>(position_ - line_start_) + 1,
            .starts_line = line_ != previous_line};
  const size_t start = position_;
  if (position_ >= text_.size()) return;
  if (letter() == '"' || letter() == '\'') return scan_string();
  if (is_digit(letter()) || (letter() == '.' && is_digit(letter(1)))) {
    scan_number();
  } else if (is_name_letter(letter())) {
    token_.kind = Token::Kind::Name;
    while (is_name_letter(letter())) ++position_;
  } else {
    token_.kind = Token::Kind::Punctuation;
    const auto* found = std::ranges::find_if(
        kLongPunctuation, [&](const char* text) { return text_.substr(start).starts_with(text); });
    position_ += found == kLongPunctuation.end() ? 1 : std::string_view(*found).size();
  }
  token_.text = text_.substr(start, position_ - start);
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
