// The exceptions that the library throws.
#pragma once

#include <stdexcept>

namespace idist {

/// The base of them all. Thrown as it is for a bad argument or a bad environment.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Another rank died, failed or did not answer in time. The cause lies there, and the launcher's report says so.
class CommunicationError : public Error {
 public:
  using Error::Error;
};

/// The ranks made calls that do not fit together. The message lists what each one called.
class MismatchError : public Error {
 public:
  using Error::Error;
};

}  // namespace idist
