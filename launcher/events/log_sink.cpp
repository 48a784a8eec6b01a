#include "launcher/events/log_sink.hpp"

#include <chrono>
#include <utility>

#include "launcher/events/log_line.hpp"

namespace idistrun::events {

LogSink::LogSink(const job::JobSpec& spec, output::OutputSinks& sinks, int descriptor)
    : spec_(spec),
      sinks_(sinks),
      file_(std::make_shared<output::Destination>(descriptor, spec.output.events_file->value)),
      alarm_(sinks.executor(), [this] { flush(); }) {}

void LogSink::take(const JobEvent& event) {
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

void LogSink::flush() {
  if (success_) write(*std::exchange(success_, std::nullopt));
}

void LogSink::write(const JobEvent& event) {
  sinks_.events().write(file_, encode_line(event, spec_.hostname, spec_.rendezvous.run_id));
}

}  // namespace idistrun::events
