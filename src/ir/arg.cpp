#include "graphopt/arg.h"

#include <array>

#include "graphopt/graph.h"
#include "graphopt/text.h"
#include "support/encoding.h"
#include "support/format.h"
#include "support/hash.h"

namespace graphopt {
namespace {

constexpr std::array kTagKeywords = {"device", "layout", "memory_format", "op"};

std::string as_block(const Graph& graph) {
  std::string block = "graph {";
  for (const char letter : "\n" + to_text(graph)) {
    block += letter;
    if (letter == '\n') block += "    ";
  }
  block.resize(block.size() - 2);
  return block + "}";
}

}  // namespace

std::string to_string(Tag::Kind kind) { return kTagKeywords[static_cast<size_t>(kind)]; }

std::optional<Tag::Kind> parse_tag_kind(std::string_view keyword) {
  for (size_t i = 0; i < kTagKeywords.size(); ++i) {
    if (keyword == kTagKeywords[i]) return static_cast<Tag::Kind>(i);
  }
  return std::nullopt;
}

Real Arg::to_real() const {
  if (is<bool>()) return as<bool>() ? 1.0 : 0.0;
  return is<Sym>() ? Real(as<Sym>()) : as<Real>();
}

bool Arg::is_number(double value) const {
  return is_number() && to_real().is_constant() && to_real().example() == value;
}

Arg Arg::map_values(const std::function<Value*(Value*)>& replacement) const {
  if (is<Value*>()) return replacement(as<Value*>());
  if (!is<List>()) return *this;
  List elements = as<List>();
  for (Arg& element : elements) element = element.map_values(replacement);
  return elements;
}

size_t Arg::hash() const {
  if (is<Value*>()) return as<Value*>()->id();
  if (is<Sym>()) return as<Sym>().hash();
  if (is<Real>()) return std::hash<double>()(as<Real>().example());
  size_t seed = data_.index();
  if (is<List>()) {
    for (const Arg& element : as<List>()) seed = hash_combine(seed, element.hash());
  }
  return seed;
}

void Arg::fail_as_unexpected() const { fail("the argument {} is of the wrong kind", *this); }

std::string to_string(const Arg& arg, const std::function<std::string(const Value&)>& name) {
  if (arg.is_none()) return "None";
  if (arg.is<Value*>()) return name ? name(*arg.as<Value*>()) : "%" + arg.as<Value*>()->name();
  if (arg.is<bool>()) return arg.as<bool>() ? "True" : "False";
  if (arg.is<Sym>()) return to_string(arg.as<Sym>());
  if (arg.is<Real>()) return to_string(arg.as<Real>());
  if (arg.is<std::string>()) return quote(arg.as<std::string>());
  if (arg.is<DType>()) return to_string(arg.as<DType>());
  if (arg.is<Tag>()) return fmt::format("{}({})", arg.as<Tag>().kind, quote(arg.as<Tag>().name));
  if (arg.is<Subgraph>()) return as_block(*arg.as<Subgraph>());
  if (arg.is<std::complex<double>>()) {
    const auto number = arg.as<std::complex<double>>();
    return fmt::format("complex({}, {})", Real(number.real()), Real(number.imag()));
  }
  std::vector<std::string> elements;
  for (const Arg& element : arg.as<Arg::List>()) elements.push_back(to_string(element, name));
  return fmt::format("[{}]", fmt::join(elements, ", "));
}

}  // namespace graphopt
