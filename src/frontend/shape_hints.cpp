#include "frontend/shape_hints.h"

#include <algorithm>
#include <charconv>
#include <ranges>

#include "ir/expression_parser.h"
#include "support/format.h"

namespace graphopt {
namespace {

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  for (const auto piece : std::views::split(text, separator))
    pieces.emplace_back(piece.begin(), piece.end());
  return pieces;
}

std::optional<int64_t> whole_number(std::string_view text) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end() ? std::optional(value) : std::nullopt;
}

ShapeHint::Size parse_size(std::string_view text) {
  if (const auto fixed = whole_number(text)) {
    if (*fixed < 0) fail("a size cannot be {}; a name such as N makes it symbolic", *fixed);
    return {"", fixed};
  }
  const size_t mark = text.find('~');
  ShapeHint::Size size{std::string(text.substr(0, mark))};
  if (!is_name(size.name)) fail("'{}' is neither a number nor a name", text);
  for (const char* word : {"inf", "nan", "and", "or", "not", "True", "False", "None"}) {
    if (size.name == word) fail("a size cannot be named '{}'", word);
  }
  if (mark == std::string_view::npos) return size;
  size.value = whole_number(text.substr(mark + 1));
  if (size.value.value_or(0) < 2) fail("the example in '{}' must be a number of at least 2", text);
  return size;
}

void parse_detail(std::string_view word, ShapeHint& hint) {
  const int rank = static_cast<int>(hint.sizes.size());
  if (const auto dtype = parse_dtype(word)) {
    hint.dtype = dtype;
  } else if (word == "contiguous" || word == "contiguous_format") {
    hint.order = row_major(rank);
  } else if (word == "channels_last" || word == "channels_last_3d") {
    const int needed = word == "channels_last" ? 4 : 5;
    if (rank != needed) fail("{} takes {} sizes, not {}", word, needed, rank);
    hint.order = channels_last(rank);
  } else {
    fail("'{}' is neither a dtype, such as f32 or i64, nor a memory format", word);
  }
}

ShapeHint parse_hint(std::string text) {
  std::erase_if(text, [](char letter) { return letter == ' ' || letter == '[' || letter == ']'; });
  const size_t equals = text.find('=');
  if (equals == 0 || equals == std::string::npos) fail("it names no input");
  ShapeHint hint{.input = text.substr(0, equals)};
  const std::vector<std::string_view> parts = split(std::string_view(text).substr(equals + 1), ':');
  if (parts.empty()) return hint;
  const bool has_commas = parts[0].find(',') != std::string_view::npos;
  std::vector<std::string_view> sizes = split(parts[0], has_commas ? ',' : 'x');
  if (has_commas && sizes.back().empty()) sizes.pop_back();
  if (std::ssize(sizes) > kHighestRank) fail("a tensor has at most {} dims", kHighestRank);
  for (const std::string_view size : sizes) hint.sizes.push_back(parse_size(size));
  for (const std::string_view word : parts | std::views::drop(1)) parse_detail(word, hint);
  return hint;
}

}  // namespace

ShapeHint ShapeHint::parse(std::string_view text) {
  try {
    return parse_hint(std::string(text));
  } catch (const InputError& error) {
    fail("--shape {}: {}\n  help: write INPUT=SIZES[:DTYPE][:FORMAT], as in 0=Nx3x224x224:f32",
         text, error.what());
  }
}

std::string to_string(const ShapeHint& hint) {
  std::vector<std::string> sizes;
  bool needs_commas = false;
  for (const auto& [name, value] : hint.sizes) {
    needs_commas = needs_commas || name.find('x') != std::string::npos;
    sizes.push_back(value ? fmt::format("{}{}{}", name, name.empty() ? "" : "~", *value) : name);
  }
  const int rank = static_cast<int>(sizes.size());
  std::string text = fmt::format("{}={}", hint.input, fmt::join(sizes, needs_commas ? "," : "x"));
  if (hint.dtype) text += ":" + to_string(*hint.dtype);
  if (hint.order && *hint.order != row_major(rank))
    text += rank == 4 ? ":channels_last" : ":channels_last_3d";
  return text;
}

std::vector<const ShapeHint*> assign_hints(const std::vector<ShapeHint>& hints,
                                           const std::vector<std::string>& names,
                                           const std::vector<size_t>& arguments) {
  std::vector<const ShapeHint*> assigned(names.size());
  for (const ShapeHint& hint : hints) {
    size_t input = std::ranges::find(names, hint.input) - names.begin();
    const int64_t position = whole_number(hint.input).value_or(-1);
    if (position >= 0 && position < std::ssize(arguments)) input = arguments[position];
    if (input == names.size()) {
      std::string listing;
      for (size_t i = 0; i < arguments.size(); ++i)
        listing += fmt::format("\n  {}: {}", i, names[arguments[i]]);
      fail("--shape names '{}', but the model's inputs are:{}", hint.input,
           listing.empty() ? " none" : listing);
    }
    if (assigned[input] != nullptr) fail("--shape is given twice for '{}'", names[input]);
    assigned[input] = &hint;
  }
  return assigned;
}

ShapeHint hint_for(std::string input, const TensorType& type) {
  ShapeHint hint{.input = std::move(input)};
  for (const Sym& size : type.sizes) hint.sizes.push_back({"", size.example()});
  if (type.dtype != DType::F32) hint.dtype = type.dtype;
  const bool has_channels = type.rank() == 4 || type.rank() == 5;
  if (has_channels && !is_dense(type, row_major(type.rank())) &&
      is_dense(type, channels_last(type.rank())))
    hint.order = channels_last(type.rank());
  return hint;
}

}  // namespace graphopt
