#include "support/encoding.h"

#include <cstdint>

#include "support/format.h"

namespace graphopt {
namespace {

constexpr std::string_view kBase64 =
    "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

void append_utf8(std::string& out, uint32_t code) {
  if (code < 0x80) {
    out += static_cast<char>(code);
    return;
  }
  const int trailing = 1 + (code >= 0x800 ? 1 : 0) + (code >= 0x10000 ? 1 : 0);
  out += static_cast<char>((0xff80U >> trailing) | (code >> (6 * trailing)));
  for (int i = trailing - 1; i >= 0; --i) out += static_cast<char>(0x80 | ((code >> (6 * i)) & 63));
}

std::string decode_utf16(std::string_view bytes, bool big_endian) {
  const auto unit = [&](size_t at) -> uint32_t {
    const auto first = static_cast<uint8_t>(bytes[at]);
    const auto second = static_cast<uint8_t>(bytes[at + 1]);
    return big_endian ? first << 8 | second : second << 8 | first;
  };
  std::string out;
  for (size_t at = 0; at + 1 < bytes.size(); at += 2) {
    uint32_t code = unit(at);
    if ((code & 0xfc00) == 0xd800 && at + 3 < bytes.size()) {
      at += 2;
      code = 0x10000 + ((code & 0x3ff) << 10) + (unit(at) & 0x3ff);
    }
    append_utf8(out, code);
  }
  return out;
}

}  // namespace

std::string encode_base64(std::string_view bytes) {
  std::string out;
  uint32_t pending = 0;
  int bits = 0;
  for (const char byte : bytes) {
    pending = pending << 8 | static_cast<uint8_t>(byte);
    for (bits += 8; bits >= 6; bits -= 6) out += kBase64[(pending >> (bits - 6)) & 63];
  }
  if (bits > 0) out += kBase64[(pending << (6 - bits)) & 63];
  out.append((4 - out.size() % 4) % 4, '=');
  return out;
}

std::string decode_base64(std::string_view text) {
  std::string out;
  uint32_t pending = 0;
  int bits = 0;
  for (const char letter : text.substr(0, text.find_last_not_of('=') + 1)) {
    const size_t digit = kBase64.find(letter);
    if (digit == std::string_view::npos) fail("the data is not base64");
    pending = pending << 6 | static_cast<uint32_t>(digit);
    bits += 6;
    if (bits >= 8) {
      bits -= 8;
      out += static_cast<char>(pending >> bits);
    }
  }
  return out;
}

std::string quote(std::string_view text) {
  std::string out = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') {
      out += {'\\', letter};
    } else if (static_cast<uint8_t>(letter) < ' ') {
      out += fmt::format("\\{:03o}", static_cast<int>(letter));
    } else {
      out += letter;
    }
  }
  return out + '"';
}

std::string decode_text(std::string bytes) {
  const std::string_view view = bytes;
  if (view.starts_with("\xef\xbb\xbf")) return bytes.substr(3);
  if (view.starts_with("\xff\xfe")) return decode_utf16(view.substr(2), false);
  if (view.starts_with("\xfe\xff")) return decode_utf16(view.substr(2), true);
  // Every format starts with an ASCII character, which gives away UTF-16 without a mark.
  if (view.size() >= 2 && (view[0] == 0) != (view[1] == 0)) return decode_utf16(view, view[0] == 0);
  return bytes;
}

}  // namespace graphopt
