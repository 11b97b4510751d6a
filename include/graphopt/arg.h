#pragma once

#include <complex>
#include <concepts>
#include <cstdint>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "graphopt/sym.h"
#include "graphopt/type.h"

namespace graphopt {

class Graph;
class Value;

/// A branch or a loop's body. It has no backward, and shares symbols with the graph around it.
using Subgraph = std::shared_ptr<const Graph>;

/// A named constant of one of PyTorch's enumerations, or the name of a device or an op.
struct Tag {
  enum class Kind : uint8_t { Device, Layout, MemoryFormat, Op };
  Kind kind;
  std::string name;
  friend bool operator==(const Tag&, const Tag&) = default;
};

/// The keyword that spells a tag: "device", "layout", "memory_format" or "op".
std::string to_string(Tag::Kind kind);
std::optional<Tag::Kind> parse_tag_kind(std::string_view keyword);

/// An op's argument, of any schema type. The default is None.
class Arg {
 public:
  using List = std::vector<Arg>;

  // NOLINTBEGIN(google-explicit-constructor): calls read best with bare values.
  Arg() = default;
  Arg(Value* value) {
    if (value != nullptr) data_ = value;
  }
  Arg(bool value) : data_(value) {}
  Arg(int value) : data_(Sym(value)) {}
  Arg(int64_t value) : data_(Sym(value)) {}
  Arg(Sym value) : data_(std::move(value)) {}
  Arg(double value) : data_(Real(value)) {}
  Arg(Real value) : data_(std::move(value)) {}
  Arg(std::complex<double> value) : data_(value) {}
  Arg(std::string value) : data_(std::move(value)) {}
  Arg(const char* value) : data_(std::string(value)) {}
  Arg(DType value) : data_(value) {}
  Arg(Tag value) : data_(std::move(value)) {}
  Arg(Subgraph value) : data_(std::move(value)) {}
  Arg(List values) : data_(std::move(values)) {}
  template <class T>
    requires(!std::same_as<T, Arg>)
  Arg(const std::vector<T>& values) : data_(List(values.begin(), values.end())) {}
  // NOLINTEND(google-explicit-constructor)

  [[nodiscard]] bool is_none() const { return data_.index() == 0; }
  /// T is Value*, bool, Sym, Real, std::complex<double>, std::string, DType, Tag, List or Subgraph.
  template <class T>
  [[nodiscard]] bool is() const {
    return std::holds_alternative<T>(data_);
  }
  /// Throws an InputError if the argument is of another kind.
  template <class T>
  [[nodiscard]] const T& as() const {
    if (!is<T>()) fail_as_unexpected();
    return std::get<T>(data_);
  }

  /// A bool, an integer or a real.
  [[nodiscard]] bool is_number() const { return is<bool>() || is<Sym>() || is<Real>(); }
  [[nodiscard]] Real to_real() const;
  /// Whether this is a constant number with the given value.
  [[nodiscard]] bool is_number(double value) const;

  /// Visits each tensor, those in lists too.
  template <class Visitor>
  void for_each_value(const Visitor& visitor) const {
    if (is<Value*>()) visitor(std::get<Value*>(data_));
    if (!is<List>()) return;
    for (const Arg& element : std::get<List>(data_)) element.for_each_value(visitor);
  }
  /// A copy in which each tensor is replaced by what `replacement` returns for it.
  [[nodiscard]] Arg map_values(const std::function<Value*(Value*)>& replacement) const;

  [[nodiscard]] size_t hash() const;
  friend bool operator==(const Arg& a, const Arg& b) { return a.data_ == b.data_; }

 private:
  [[noreturn]] void fail_as_unexpected() const;

  std::variant<std::monostate, Value*, bool, Sym, Real, std::complex<double>, std::string, DType,
               Tag, List, Subgraph>
      data_;
};

/// As in the text IR. `name` spells a tensor; by default as its own name after a '%'.
std::string to_string(const Arg& arg, const std::function<std::string(const Value&)>& name = {});

}  // namespace graphopt
