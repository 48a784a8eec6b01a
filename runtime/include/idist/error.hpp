// The exceptions that the library throws.
#pragma once

#include <stdexcept>
#include <string>

#pragma GCC visibility push(default)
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

/// The workers of spawn() failed. The message has the exception of the one at fault, if it had one.
class SpawnError : public Error {
 public:
  SpawnError(const std::string& message, int exit_code) : Error(message), exit_code_(exit_code) {}

  /// The exit code of idistrun, which is that worker's, or 128 plus its signal.
  int exit_code() const { return exit_code_; }

 private:
  int exit_code_;
};

}  // namespace idist
#pragma GCC visibility pop
