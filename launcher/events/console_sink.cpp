#include "launcher/events/console_sink.hpp"

#define SPDLOG_FMT_EXTERNAL
#include <spdlog/logger.h>
#include <spdlog/sinks/sink.h>

#include <functional>
#include <utility>

#include "launcher/diagnosis/quantities.hpp"
#include "launcher/output/message.hpp"

namespace idistrun::events {
namespace {

using Verbosity = job::OutputSpec::Verbosity;
using Write = std::function<void(const std::string& text, spdlog::level::level_enum level)>;

static_assert(static_cast<int>(LogLevel::debug) == spdlog::level::debug &&
              static_cast<int>(LogLevel::critical) == spdlog::level::critical);

// Messages have no pattern, and `write` only queues them for a writer's thread.
class QueueingSink final : public spdlog::sinks::sink {
 public:
  explicit QueueingSink(Write write) : write_(std::move(write)) {}

  void log(const spdlog::details::log_msg& message) override {
    write_({message.payload.data(), message.payload.size()}, message.level);
  }
  void flush() override {}
  void set_pattern(const std::string& /*pattern*/) override {}
  void set_formatter(std::unique_ptr<spdlog::formatter> /*formatter*/) override {}

 private:
  Write write_;
};

std::shared_ptr<spdlog::logger> make_logger(const char* name, Verbosity verbosity, Write write) {
  auto logger = std::make_shared<spdlog::logger>(name, std::make_shared<QueueingSink>(std::move(write)));
  if (verbosity == Verbosity::verbose) logger->set_level(spdlog::level::debug);
  if (verbosity == Verbosity::quiet) logger->set_level(spdlog::level::err);
  return logger;
}

Write to_stderr(output::Console& err, const cli::Environment& environment) {
  const auto terminal = cli::variable_setting(environment, "TERM");
  const bool has_colour =
      err.is_terminal() && terminal && terminal->value != "dumb" && !cli::variable_setting(environment, "NO_COLOR");
  return [&err, has_colour](const std::string& text, spdlog::level::level_enum level) {
    err.interject(output::message_lines(text, has_colour && level == spdlog::level::critical));
  };
}

Write to_upstream(UpstreamSink& upstream, UpstreamSink::Kind kind, const std::string& prefix) {
  return [&upstream, kind, prefix](const std::string& text, auto /*level*/) { upstream.send(kind, prefix + text); };
}

}  // namespace

ConsoleSink::ConsoleSink(const job::JobSpec& spec, output::Console& err, UpstreamSink* upstream)
    : shows_verdict_(!upstream) {
  const auto writer = [&](UpstreamSink::Kind kind, const std::string& prefix) {
    return upstream ? to_upstream(*upstream, kind, prefix) : to_stderr(err, spec.environment);
  };
  node_ = make_logger("node", spec.output.verbosity, writer(UpstreamSink::Kind::of_node, spec.hostname + ": "));
  job_ = make_logger("job", spec.output.verbosity, writer(UpstreamSink::Kind::of_job, ""));
}

void ConsoleSink::take(const JobEvent& event) {
  std::visit([this](const auto& each) { this->on(each); }, event);
}

void ConsoleSink::log(LogLevel level, const std::string& text) {
  node_->log(static_cast<spdlog::level::level_enum>(level), text);
}

void ConsoleSink::on(const NodeJoined& event) {
  node_->debug("{} joined with {}", event.node, diagnosis::counted(event.workers, "worker"));
}

void ConsoleSink::on(const GenerationStarted& event) {
  node_->debug("generation {}: this is node {} of {}, in a world of {}", event.generation, event.node_rank, event.nodes,
               event.world_size);
}

void ConsoleSink::on(const WorkerStarted& event) { node_->debug("rank {} started as pid {}", event.rank, event.pid); }

void ConsoleSink::on(const WorkerExited& event) { node_->debug("rank {} {}", event.rank, event.how); }

void ConsoleSink::on(const SignalReceived& event) { node_->debug("received {}", event.signal); }

void ConsoleSink::on(const Warned& event) { (event.is_of_job ? job_ : node_)->warn(event.text); }

void ConsoleSink::on(const Finished& event) {
  if (shows_verdict_ && !event.text.empty()) node_->critical(event.text);
  if (event.code == 0) node_->debug("every worker succeeded");
}

void ConsoleSink::on(const OutputLost& event) {
  if (!event.follows_success) node_->warn("some output is lost: {}", event.error);
  if (event.follows_success && shows_verdict_) node_->critical(event.text);
}

}  // namespace idistrun::events
