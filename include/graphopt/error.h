#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace graphopt {

/// Whose fault an error is. The values are the CLI's exit statuses.
enum class ErrorKind : uint8_t {
  CheckFailed = 1,  ///< a check that the user asked for
  BadInput = 2,
  Unsupported = 3,  ///< valid, but beyond this release or the options given
  System = 4,       ///< the toolchain or the file system
  Internal = 70,
};

/// The base of everything that graphopt throws.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  [[nodiscard]] ErrorKind kind() const { return kind_; }

  /// Throws an error of this one's type, with `context` and a colon before its message.
  [[noreturn]] void rethrow_in(const std::string& context) const;

 private:
  ErrorKind kind_;
};

template <ErrorKind Kind>
class ErrorOf : public Error {
 public:
  explicit ErrorOf(const std::string& message) : Error(Kind, message) {}
};

using CheckError = ErrorOf<ErrorKind::CheckFailed>;
using InputError = ErrorOf<ErrorKind::BadInput>;
using UnsupportedError = ErrorOf<ErrorKind::Unsupported>;
using SystemError = ErrorOf<ErrorKind::System>;
using InternalError = ErrorOf<ErrorKind::Internal>;

}  // namespace graphopt
