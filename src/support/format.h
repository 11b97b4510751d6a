// Formatting, and errors with formatted messages.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <concepts>
#include <source_location>
#include <string>
#include <string_view>
#include <utility>

#include "graphopt/error.h"

namespace graphopt {

template <class E = InputError, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw E(fmt::format(format, std::forward<Args>(args)...));
}

inline void invariant(bool holds, std::string_view what,
                      std::source_location where = std::source_location::current()) {
  if (!holds) fail<InternalError>("{} does not hold in {}", what, where.function_name());
}

// Runs `action`, and puts `context()` before the message of any error that it throws.
template <class Context, class Action>
decltype(auto) in_context(const Context& context, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    error.rethrow_in(context());
  }
}

class Arg;
class Real;
class Sym;
struct Condition;
struct TensorType;

// Enumerations qualify through a to_string in their own namespace.
template <class T>
concept Printable = std::same_as<T, Arg> || std::same_as<T, Real> || std::same_as<T, Sym> ||
                    std::same_as<T, Condition> || std::same_as<T, TensorType> ||
                    (std::is_enum_v<T> && requires(T value) { to_string(value); });

}  // namespace graphopt

template <graphopt::Printable T>
struct fmt::formatter<T> : fmt::formatter<std::string_view> {
  auto format(const T& value, fmt::format_context& context) const {
    return fmt::formatter<std::string_view>::format(to_string(value), context);
  }
};
