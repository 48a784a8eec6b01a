#include "launcher/events/console_sink.hpp"

#define SPDLOG_FMT_EXTERNAL
#include <spdlog/logger.h>
#include <spdlog/sinks/sink.h>

#include <boost/hana/functional/overload.hpp>
#include <functional>
#include <utility>

#include "launcher/diagnosis/quantities.hpp"
#include "launcher/output/message.hpp"

namespace idistrun::events {
namespace {

using Verbosity = job::OutputSpec::Verbosity;

static_assert(static_cast<int>(LogLevel::debug) == spdlog::level::debug &&
              static_cast<int>(LogLevel::critical) == spdlog::level::critical);

// Messages have no pattern, and `write` only queues them for a writer's thread.
class QueueingSink final : public spdlog::sinks::sink {
 public:
  using Write = std::function<void(const std::string& text, bool is_verdict)>;

  explicit QueueingSink(Write write) : write_(std::move(write)) {}

  void log(const spdlog::details::log_msg& message) override {
    write_({message.payload.data(), message.payload.size()}, message.level == spdlog::level::critical);
  }
  void flush() override {}
  void set_pattern(const std::string& /*pattern*/) override {}
  void set_formatter(std::unique_ptr<spdlog::formatter> /*formatter*/) override {}

 private:
  Write write_;
};

}  // namespace

ConsoleSink::ConsoleSink(const job::JobSpec& spec, output::Console& err, UpstreamSink* upstream)
    : shows_verdict_(!upstream) {
  const auto variable = cli::variables_of(spec.environment);
  const bool has_colour = err.is_terminal() && variable("TERM").value_or("dumb") != "dumb" && !variable("NO_COLOR");
  const auto make_logger = [&](const char* name, UpstreamSink::Kind kind, const std::string& prefix) {
    const auto write = [=, &err](const std::string& text, bool is_verdict) {
      if (upstream) return upstream->send(kind, prefix + text);
      err.interject(output::message_lines(text, has_colour && is_verdict));
    };
    auto logger = std::make_shared<spdlog::logger>(name, std::make_shared<QueueingSink>(write));
    if (spec.output.verbosity == Verbosity::verbose) logger->set_level(spdlog::level::debug);
    if (spec.output.verbosity == Verbosity::quiet) logger->set_level(spdlog::level::err);
    return logger;
  };
  node_ = make_logger("node", UpstreamSink::Kind::of_node, spec.hostname + ": ");
  job_ = make_logger("job", UpstreamSink::Kind::of_job, "");
}

void ConsoleSink::log(LogLevel level, const std::string& text) {
  node_->log(static_cast<spdlog::level::level_enum>(level), text);
}

void ConsoleSink::take(const JobEvent& any) {
  const auto show = boost::hana::overload(
      [](const Launched& /*event*/) {}, [](const Progressed& /*event*/) {},
      [&](const NodeJoined& event) {
        node_->debug("{} joined with {}", event.node, diagnosis::counted(event.workers, "worker"));
      },
      [&](const GenerationStarted& event) {
        node_->debug("generation {}: this is node {} of {}, in a world of {}", event.generation, event.node_rank,
                     event.nodes, event.world_size);
      },
      [&](const WorkerStarted& event) { node_->debug("rank {} started as pid {}", event.rank, event.pid); },
      [&](const WorkerExited& event) { node_->debug("rank {} {}", event.rank, event.how); },
      [&](const SignalReceived& event) { node_->debug("received {}", event.signal); },
      [&](const Warned& event) { (event.is_of_job ? job_ : node_)->warn(event.text); },
      [&](const Finished& event) {
        if (shows_verdict_ && !event.text.empty()) node_->critical(event.text);
        if (event.code == 0) node_->debug("every worker succeeded");
      },
      [&](const OutputLost& event) {
        if (!event.follows_success) node_->warn("some output is lost: {}", event.error);
        if (event.follows_success && shows_verdict_) node_->critical(event.text);
      });
  std::visit(show, any);
}

}  // namespace idistrun::events
