#pragma once

#include <string>
#include <string_view>

namespace graphopt {

std::string encode_base64(std::string_view bytes);
// Skips white space. Throws an InputError for anything else that is not base64.
std::string decode_base64(const std::string& text);

// A double-quoted literal that means `text` both in the text IR and in C++. It is always UTF-8.
std::string quote(std::string_view text);

// The text of a file, as UTF-8 without a byte-order mark. The file must be UTF-8, or UTF-16 that
// starts with its mark. Otherwise this throws an InputError that starts with "file:line:column".
std::string decode_text(std::string_view bytes, std::string_view file);

// The number of characters in UTF-8 text.
size_t count_characters(std::string_view text);

}  // namespace graphopt
