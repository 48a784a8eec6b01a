#include "runtime/backends/errors.hpp"

#include <c10/util/Exception.h>
#include <c10/util/Type.h>

#include <algorithm>

namespace idist::detail {

bool is_timeout(const std::exception& error) {
  // LibTorch does not ship Gloo's headers, so its exceptions are known by their namespace.
  if (dynamic_cast<const c10::Error*>(&error) || c10::demangle(typeid(error).name()).starts_with("gloo::")) {
    const std::string text = summary_of(error);
    return text.find("imed out") != std::string::npos || text.find("imeout") != std::string::npos;
  }
  return dynamic_cast<const Timeout*>(&error) != nullptr;
}

std::string summary_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  std::string text = from_torch ? from_torch->what_without_backtrace() : error.what();
  text = text.substr(0, text.find(" This is typically caused by"));
  const std::size_t position_end = text.find("] ");
  if (text.starts_with('[') && position_end != std::string::npos) text.erase(0, position_end + 2);
  std::ranges::replace(text, '\n', ' ');
  return text;
}

}  // namespace idist::detail
