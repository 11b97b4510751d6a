#pragma once

#include <string>
#include <string_view>

namespace graphopt {

std::string encode_base64(std::string_view bytes);
std::string decode_base64(std::string_view text);

// A double-quoted literal that means `text` both in the text IR and in C++.
std::string quote(std::string_view text);

// The text of a file as UTF-8 without a byte-order mark, whether it was UTF-8 or UTF-16.
std::string decode_text(std::string bytes);

}  // namespace graphopt
