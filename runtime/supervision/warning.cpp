#include "runtime/supervision/warning.hpp"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

namespace idist::detail {
namespace {

constexpr const char* logger_name = "idist";

// Registered as the library loads, so that main() can configure it before the first warning.
const std::shared_ptr<spdlog::logger> default_logger = [] {
  auto logger = std::make_shared<spdlog::logger>(logger_name, std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_pattern("%n: %v");
  if (!spdlog::get(logger_name)) spdlog::register_logger(logger);
  return logger;
}();

}  // namespace

void notify(const std::string& text) {
  // Looked up each time, since the program may have put a logger of its own in its place.
  const std::shared_ptr<spdlog::logger> registered = spdlog::get(logger_name);
  (registered ? registered : default_logger)->log(spdlog::level::warn, spdlog::string_view_t(text));
}

}  // namespace idist::detail
