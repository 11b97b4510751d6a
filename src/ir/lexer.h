// The tokens of the text IR, rule files, target files, schemas and size expressions.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace graphopt {

struct Token {
  enum class Kind : uint8_t { Name, Integer, Real, String, Punctuation, End };
  Kind kind = Kind::End;
  std::string text;  // of a String, its contents
  int line = 1;
  int column = 1;            // counts characters, not bytes
  bool starts_line = false;  // false on a line that a backslash continues
};

// White space and # comments only separate tokens. A backslash at the end of a line joins the next
// line to it.
class Lexer {
 public:
  // Errors start with "file:line:column", or without a file name quote the whole text.
  explicit Lexer(std::string_view text, std::string file = "");

  [[nodiscard]] const Token& peek() const { return token_; }
  [[nodiscard]] Token peek_second() const;
  [[nodiscard]] bool at_end() const { return token_.kind == Token::Kind::End; }
  // These three look for a name or punctuation.
  [[nodiscard]] bool at(std::string_view text) const;
  bool accept(std::string_view text);
  void expect(std::string_view text);

  Token take();
  std::string take(Token::Kind kind, std::string_view what);
  int64_t take_integer();  // with an optional minus
  // "aten.add.Tensor" or "mylib::pack"
  std::string take_qualified_name();

  // Calls `element` for each comma-separated element, and takes `closer`.
  template <class Element>
  void list_until(std::string_view closer, const Element& element) {
    while (!accept(closer)) {
      element();
      if (!accept(",")) return expect(closer);
    }
  }

  [[nodiscard]] const std::string& file() const { return file_; }
  [[nodiscard]] std::string location(const Token& token) const;
  [[noreturn]] void fail_at(const Token& token, std::string_view message) const;
  [[noreturn]] void fail_expecting(std::string_view what) const;

  // Held by a parser while it recurses, which bounds the depth.
  class Nesting {
   public:
    explicit Nesting(Lexer& lexer);
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;
    ~Nesting() { --lexer_.depth_; }

   private:
    Lexer& lexer_;
  };

 private:
  void advance();
  bool skip_space();  // returns whether a line ended
  void skip_blanks();
  bool skip_line_break();
  void skip_continuation();
  void scan_token();
  void scan_number();
  void scan_string();
  void scan_escape();
  void refuse_lookalike() const;
  [[nodiscard]] Token here() const;
  [[nodiscard]] char letter(size_t ahead = 0) const;

  std::string_view text_;
  std::string file_;
  size_t position_ = 0;
  // Moves on by the extra bytes of each character beyond ASCII, so that a column is a difference.
  size_t line_start_ = 0;
  int line_ = 1;
  int depth_ = 0;
  Token token_;
};

// Whether `text` is one Name token.
bool is_name(std::string_view text);

}  // namespace graphopt
