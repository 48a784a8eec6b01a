#include "runtime/backends/errors.hpp"

#include <c10/util/Exception.h>
#include <c10/util/Type.h>

#include <algorithm>
#include <idist/error.hpp>
#include <initializer_list>
#include <new>
#include <string_view>

namespace idist::detail {
namespace {

// LibTorch does not ship Gloo's headers, and NCCL's need CUDA's, so their exceptions are known by name.
std::string type_name_of(const std::exception& error) { return c10::demangle(typeid(error).name()); }

bool says_any(const std::exception& error, std::initializer_list<std::string_view> parts) {
  const std::string text = summary_of(error);
  return std::ranges::any_of(parts, [&](std::string_view part) { return text.find(part) != std::string::npos; });
}

}  // namespace

bool is_timeout(const std::exception& error) {
  if (dynamic_cast<const c10::Error*>(&error) || type_name_of(error).starts_with("gloo::")) {
    return says_any(error, {"imed out", "imeout"});
  }
  return dynamic_cast<const Timeout*>(&error) != nullptr;
}

bool is_own_fault(const std::exception& error) {
  // The watchdog wraps whatever it meets in one type. NCCL's own texts are those of ncclGetErrorString().
  return dynamic_cast<const c10::OutOfMemoryError*>(&error) || dynamic_cast<const std::bad_alloc*>(&error) ||
         says_any(error, {"CUDA error", "out of memory", "unhandled cuda error", "invalid usage", "invalid argument",
                          "No space left on device", "ddress already in use"});
}

bool is_about_peer(const std::exception& error) {
  if (is_own_fault(error)) return false;
  const std::string type = type_name_of(error);
  if (type == "gloo::IoException" || dynamic_cast<const c10::DistNetworkError*>(&error)) return true;
  if (!dynamic_cast<const c10::DistError*>(&error) && type != "c10d::nccl2::NCCLException") return false;
  return says_any(error, {"imed out", "imeout", "remote process exited", "communicator was aborted", "store->get(",
                          "onnection closed", "onnection reset", "onnection refused"});
}

std::exception_ptr library_error(const std::string& context, const std::exception& cause) {
  const std::string text = context + ": " + summary_of(cause);
  return is_own_fault(cause) ? std::make_exception_ptr(Error(text)) : std::make_exception_ptr(CommunicationError(text));
}

std::string summary_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  std::string text = from_torch ? from_torch->what_without_backtrace() : error.what();
  text = text.substr(0, text.find(" This is typically caused by"));
  // The watchdog's error quotes another, with its stack trace.
  text = text.substr(0, text.find("\nException raised from "));
  const std::size_t position_end = text.find("] ");
  if (text.starts_with('[') && position_end != std::string::npos) text.erase(0, position_end + 2);
  std::ranges::replace(text, '\n', ' ');
  return text;
}

}  // namespace idist::detail
