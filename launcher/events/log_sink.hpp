// Appends events to the file of --events.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <utility>

#include "launcher/events/log_line.hpp"
#include "launcher/events/log_marker.hpp"
#include "launcher/events/upstream_sink.hpp"
#include "launcher/job/spec.hpp"
#include "launcher/output/sinks.hpp"

namespace idistrun::events {

// A success waits until flush(), since lost output can still turn it into a failure, but for a second at most.
class LogSink {
 public:
  LogSink(const job::JobSpec& spec, output::OutputSinks& sinks, int descriptor, UpstreamSink* upstream)
      : spec_(spec),
        sinks_(sinks),
        file_(std::make_shared<output::Destination>(descriptor, spec.output.events_file->value)),
        copy_to_(upstream && needs_copy_of(file_->name(), spec.control->mark) ? upstream : nullptr),
        alarm_(sinks.executor(), [this] { flush(); }) {}

  void take(const JobEvent& event) {
    const auto* loss = std::get_if<OutputLost>(&event);
    if (const auto* verdict = std::get_if<Finished>(&event); verdict && verdict->code == 0) {
      success_ = *verdict;
      alarm_.set(std::chrono::steady_clock::now() + std::chrono::seconds(1));
    } else if (loss && success_) {
      success_ = Finished{.code = loss->code, .text = loss->text};
    } else if (!loss || loss->follows_success) {
      write(event);
    }
  }

  void flush() {
    if (success_) write(*std::exchange(success_, std::nullopt));
  }

 private:
  void write(const JobEvent& event) {
    const std::string line = encode_line(event, spec_.hostname, spec_.rendezvous.run_id);
    sinks_.events().write(file_, line);
    if (copy_to_) copy_to_->send(UpstreamSink::Kind::event, line);
  }

  const job::JobSpec& spec_;
  output::OutputSinks& sinks_;
  std::shared_ptr<output::Destination> file_;
  UpstreamSink* copy_to_;
  std::optional<Finished> success_;
  net::Alarm alarm_;
};

}  // namespace idistrun::events
