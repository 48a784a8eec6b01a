#include "runtime/supervision/failure.hpp"

#include <c10/util/Exception.h>
#include <c10/util/Type.h>
#include <cxxabi.h>

#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <fstream>
#include <idist/error.hpp>
#include <nlohmann/json.hpp>

#include "runtime/backends/errors.hpp"
#include "runtime/base/variables.hpp"

namespace idist::detail {
namespace {

constexpr std::size_t max_text_bytes = 65536;

struct ExceptionText {
  std::string message;
  std::string with_stack;
  bool is_communication = false;
};

ExceptionText text_of(const std::exception_ptr& error) try {
  std::rethrow_exception(error);
} catch (const std::exception& thrown) {
  const std::string type = c10::demangle(typeid(thrown).name()) + ": ";
  const auto* from_torch = dynamic_cast<const c10::Error*>(&thrown);
  return {type + (from_torch ? from_torch->what_without_backtrace() : thrown.what()), type + thrown.what(),
          dynamic_cast<const CommunicationError*>(&thrown) != nullptr || is_about_peer(thrown)};
} catch (const char* text) {
  return {text, text};
} catch (const std::string& text) {
  return {text, text};
} catch (...) {
  const std::string text = "an exception of type " + c10::demangle(abi::__cxa_current_exception_type()->name());
  return {text, text};
}

}  // namespace

std::string describe_exception(const std::exception_ptr& error) { return text_of(error).message; }

void record_failure(const std::exception_ptr& error) noexcept {
  const char* path = std::getenv(variables::error_file);
  if (!path || !*path) return;
  const ExceptionText text = text_of(error);
  nlohmann::json record;
  record["message"]["message"] = text.message.substr(0, max_text_bytes);
  record["message"]["extraInfo"]["py_callstack"] = text.with_stack.substr(0, max_text_bytes);
  record["message"]["extraInfo"]["timestamp"] = std::to_string(std::time(nullptr));
  record["idist"] = {{"version", 1}, {"communication", text.is_communication}};
  // The launcher may read the file at any moment, or kill this process halfway.
  const std::string draft = std::string(path) + ".part";
  std::ofstream out(draft);
  out << record.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
  out.close();
  if (out) std::rename(draft.c_str(), path);
}

void record_uncaught_exceptions() {
  static const std::terminate_handler earlier = std::set_terminate([] {
    if (const auto error = std::current_exception()) record_failure(error);
    earlier();
  });
}

std::string read_failure(const std::string& path) {
  const auto record = nlohmann::json::parse(std::ifstream(path), nullptr, /*allow_exceptions=*/false);
  if (!record.contains("message")) return "";
  const nlohmann::json& outer = record["message"];
  const nlohmann::json& text = outer.contains("message") ? outer["message"] : outer;
  return text.is_string() ? text.get<std::string>() : "";
}

}  // namespace idist::detail
