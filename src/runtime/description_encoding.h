// Flattens a description of descriptions.h into the lists that a program's tables hold, and reads
// it back. Both directions walk the same fields in the same order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace graphopt {
namespace description_fields {

template <class T>
inline constexpr bool kIsList = false;
template <class T>
inline constexpr bool kIsList<std::vector<T>> = true;

template <class Description, class... Fields>
inline constexpr bool kTakes = requires { Description{std::declval<Fields>()...}; };
template <class Description, class... Fields>
inline constexpr bool kTakesOneMore = requires { Description{std::declval<Fields>()..., {}}; };

template <class Description>
auto reads(Description& description) {
  if constexpr (requires { Description::reads(description); }) {
    return Description::reads(description);
  } else {
    return std::tuple<>();
  }
}

template <class Description>
auto writes(Description& description) {
  if constexpr (requires { Description::writes(description); }) {
    return Description::writes(description);
  } else {
    return std::tuple<>();
  }
}

template <class Description>
auto settings(Description& description) {
  if constexpr (requires { Description::settings(description); }) {
    return Description::settings(description);
  } else {
    return std::tuple<>();
  }
}

template <class Description, class... Fields, class Visitor>
void visit_all(const std::tuple<Fields&...>& fields, const Visitor& visitor) {
  static_assert(kTakes<Description, Fields&...> && !kTakesOneMore<Description, Fields&...>,
                "reads, writes and settings must list every field, in the declared order");
  std::apply([&](auto&... field) { (visitor(field), ...); }, fields);
}

template <class Description, class Visitor>
void for_each(Description& description, const Visitor& visitor) {
  visit_all<Description>(
      std::tuple_cat(reads(description), writes(description), settings(description)), visitor);
}

template <class Field, class Visitor>
void visit_tensors(Field& field, const Visitor& visitor) {
  if constexpr (kIsList<std::remove_const_t<Field>>) {
    for (auto& tensor : field) visitor(tensor);
  } else {
    visitor(field);
  }
}

}  // namespace description_fields

// These two also visit absent tensors.

template <class Description, class Visitor>
void for_each_read(Description& description, const Visitor& visitor) {
  std::apply([&](auto&... field) { (description_fields::visit_tensors(field, visitor), ...); },
             description_fields::reads(description));
}

template <class Description, class Visitor>
void for_each_written(Description& description, const Visitor& visitor) {
  std::apply([&](auto&... field) { (description_fields::visit_tensors(field, visitor), ...); },
             description_fields::writes(description));
}

// Flags, enums and the lengths of lists are among the integers. A description has at most one text.
template <class Tensor, class Integer, class Real>
struct EncodedDescription {
  std::vector<Tensor> tensors;
  std::vector<Integer> integers;
  std::vector<Real> reals;
  std::string text;

  template <class Description>
  static EncodedDescription of(const Description& description) {
    EncodedDescription encoded;
    encoded.append(description);
    return encoded;
  }

  template <class Field>
  void append(const Field& field) {
    if constexpr (std::is_same_v<Field, Tensor>) {
      tensors.push_back(field);
    } else if constexpr (std::is_same_v<Field, Real>) {
      reals.push_back(field);
    } else if constexpr (std::is_same_v<Field, std::string>) {
      text = field;
    } else if constexpr (std::is_same_v<Field, Integer>) {
      integers.push_back(field);
    } else if constexpr (std::is_scalar_v<Field>) {
      integers.emplace_back(static_cast<int64_t>(field));
    } else if constexpr (description_fields::kIsList<Field>) {
      append(field.size());
      for (const auto& element : field) append(element);
    } else {
      description_fields::for_each(field, [this](const auto& part) { this->append(part); });
    }
  }
};

// Undoes `append`, once the sizes are numbers. Each tensor gets its position as its `slot`.
template <class Tensor>
class DescriptionDecoder {
 public:
  explicit DescriptionDecoder(const EncodedDescription<Tensor, int64_t, double>& encoded)
      : encoded_(encoded) {}

  template <class Field>
  Field take() {
    Field field{};
    if constexpr (std::is_same_v<Field, Tensor>) {
      field = encoded_.tensors.at(tensors_taken_);
      field.slot = tensors_taken_++;
    } else if constexpr (std::is_same_v<Field, double>) {
      field = encoded_.reals.at(reals_taken_++);
    } else if constexpr (std::is_same_v<Field, std::string>) {
      field = encoded_.text;
    } else if constexpr (std::is_scalar_v<Field>) {
      field = static_cast<Field>(encoded_.integers.at(integers_taken_++));
    } else if constexpr (description_fields::kIsList<Field>) {
      field.resize(take<size_t>());
      for (auto& element : field) element = take<typename Field::value_type>();
    } else {
      description_fields::for_each(
          field, [this]<class Part>(Part& part) { part = this->template take<Part>(); });
    }
    return field;
  }

  [[nodiscard]] std::vector<int64_t> remaining_integers() const {
    return {encoded_.integers.begin() + static_cast<std::ptrdiff_t>(integers_taken_),
            encoded_.integers.end()};
  }

 private:
  const EncodedDescription<Tensor, int64_t, double>& encoded_;
  size_t tensors_taken_ = 0;
  size_t integers_taken_ = 0;
  size_t reals_taken_ = 0;
};

}  // namespace graphopt
