#include <spdlog/sinks/basic_file_sink.h>
#include <spdlog/sinks/stdout_color_sinks.h>

#include <idist/context.hpp>
#include <idist/error.hpp>
#include <idist/training/logger.hpp>

namespace idist {

std::shared_ptr<spdlog::logger> setup_logger(const std::string& name, const LoggerOptions& options) {
  const int rank = get_rank();
  auto logger = std::make_shared<spdlog::logger>(options.rank ? name : name + "[" + std::to_string(rank) + "]");
  if (options.rank.value_or(rank) != rank) {
    logger->set_level(spdlog::level::off);
    return logger;
  }
  logger->sinks().push_back(std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
  try {
    if (!options.file.empty())
      logger->sinks().push_back(std::make_shared<spdlog::sinks::basic_file_sink_mt>(options.file));
  } catch (const spdlog::spdlog_ex& error) {
    throw Error(error.what());
  }
  logger->set_pattern(options.pattern);
  logger->set_level(options.level);
  // The last lines before a crash are the ones that get read.
  logger->flush_on(spdlog::level::trace);
  return logger;
}

}  // namespace idist
