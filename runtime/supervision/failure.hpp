// Telling the launcher why a worker failed, through the file that TORCHELASTIC_ERROR_FILE names.
#pragma once

#include <exception>
#include <string>

namespace idist::detail {

// "Type: text"
std::string describe_exception(const std::exception_ptr& error);

// Does nothing if the launcher gave no file, or it cannot be written. Text beyond 64 KiB is cut.
void record_failure(const std::exception_ptr& error) noexcept;

// Has an uncaught exception recorded before it ends the process.
void record_uncaught_exceptions();

// The text of a record. Empty if there is none at `path`.
std::string read_failure(const std::string& path);

}  // namespace idist::detail
