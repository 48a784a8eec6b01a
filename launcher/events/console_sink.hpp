// Words events for people, and logs them through spdlog. --verbose and --quiet set the loggers' level.
#pragma once

#include <spdlog/fwd.h>

#include <memory>
#include <string>

#include "launcher/events/upstream_sink.hpp"

namespace idistrun::events {

// spdlog's. `error` shows even with --quiet, and `critical` is the highlighted verdict.
enum class LogLevel { debug = 1, info, warn, error, critical };

class ConsoleSink {
 public:
  // With an `upstream`, messages go there in place of stderr, and the verdict is left to it.
  ConsoleSink(const job::JobSpec& spec, output::Console& err, UpstreamSink* upstream);

  void take(const JobEvent& any);
  void log(LogLevel level, const std::string& text);

 private:
  bool shows_verdict_;
  // "job" is for messages that every node has, which a remote launcher shows only once.
  std::shared_ptr<spdlog::logger> node_, job_;
};

}  // namespace idistrun::events
