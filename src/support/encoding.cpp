#include "support/encoding.h"

#include <iconv.h>
#include <resolv.h>

#include <algorithm>
#include <climits>
#include <cstdint>

#include "support/format.h"

namespace graphopt {
namespace {

constexpr std::string_view kUtf8Mark = "\xef\xbb\xbf";

struct Conversion {
  std::string text;         // UTF-8
  std::string_view unread;  // starts at the first invalid character, if there is one
};

Conversion to_utf8(std::string_view bytes, const char* encoding) {
  // Two bytes of UTF-16 become at most three of UTF-8.
  std::string text(bytes.size() + (bytes.size() / 2), '\0');
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(converter) == -1)
    fail<SystemError>("this system's iconv cannot read {}", encoding);
  char* source = const_cast<char*>(bytes.data());  // iconv only reads it
  char* target = text.data();
  size_t unread = bytes.size();
  size_t room = text.size();
  iconv(converter, &source, &unread, &target, &room);
  iconv_close(converter);
  text.resize(text.size() - room);
  return {std::move(text), bytes.substr(bytes.size() - unread)};
}

bool is_ascii(char letter) { return static_cast<uint8_t>(letter) < 0x80; }

[[noreturn]] void fail_after(std::string_view valid, std::string_view file,
                             std::string_view fault) {
  fail("{}:{}:{}: {}\n  help: save the file as UTF-8, or as UTF-16 with a byte-order mark", file,
       std::ranges::count(valid, '\n') + 1,
       count_characters(valid.substr(valid.rfind('\n') + 1)) + 1, fault);
}

}  // namespace

std::string encode_base64(std::string_view bytes) {
  std::string text((bytes.size() + 2) / 3 * 4, '\0');
  // The length is known already, so it does not matter that the int returned may overflow.
  b64_ntop(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(), text.data(),
           text.size() + 1);
  return text;
}

std::string decode_base64(const std::string& text) {
  // b64_pton counts in an int, and may touch a byte beyond the last that it decodes.
  const size_t room = (text.size() / 4 * 3) + 3;
  if (room > INT_MAX) fail<UnsupportedError>("the data has more than 2 GiB");
  std::string bytes(room, '\0');
  const int size = b64_pton(text.c_str(), reinterpret_cast<uint8_t*>(bytes.data()), room);
  if (size < 0 || text.find('\0') != std::string::npos) {
    fail(
        "the data is not base64\n  help: use A-Z, a-z, 0-9, + and /, and pad it with = to a "
        "multiple of four characters");
  }
  bytes.resize(size);
  return bytes;
}

std::string quote(std::string_view text) {
  const bool is_utf8 = std::ranges::all_of(text, is_ascii) || to_utf8(text, "UTF-8").unread.empty();
  std::string out = "\"";
  for (const char letter : text) {
    const auto code = static_cast<uint8_t>(letter);
    if (letter == '"' || letter == '\\') {
      out += {'\\', letter};
    } else if (code < ' ' || !(is_utf8 || is_ascii(letter))) {
      out += fmt::format("\\{:03o}", code);
    } else {
      out += letter;
    }
  }
  return out + '"';
}

std::string decode_text(std::string_view bytes, std::string_view file) {
  const bool is_utf16 = bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff");
  const char* encoding = is_utf16 ? "UTF-16" : "UTF-8";
  if (bytes.starts_with(kUtf8Mark)) bytes.remove_prefix(kUtf8Mark.size());
  Conversion converted = to_utf8(bytes, encoding);
  const std::string_view text = converted.text;
  if (const size_t nul = text.find('\0'); nul != std::string_view::npos)
    fail_after(text.substr(0, nul), file, fmt::format("a NUL is not {} text", encoding));
  if (!converted.unread.empty()) {
    fail_after(text, file,
               fmt::format("the byte {:#04x} is not {} text",
                           static_cast<uint8_t>(converted.unread.front()), encoding));
  }
  return std::move(converted.text);
}

size_t count_characters(std::string_view text) {
  // Every byte of a character but the first is 10xxxxxx.
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
}

}  // namespace graphopt
