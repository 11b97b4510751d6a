#include "graphopt/error.h"

namespace graphopt {

void Error::rethrow_in(const std::string& context) const {
  const std::string message = context + ": " + what();
  switch (kind_) {
    case ErrorKind::CheckFailed:
      throw CheckError(message);
    case ErrorKind::BadInput:
      throw InputError(message);
    case ErrorKind::Unsupported:
      throw UnsupportedError(message);
    case ErrorKind::System:
      throw SystemError(message);
    case ErrorKind::Internal:
      break;
  }
  throw InternalError(message);
}

}  // namespace graphopt
