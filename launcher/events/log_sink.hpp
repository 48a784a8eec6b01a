// Appends events to the file of --events.
#pragma once

#include <memory>
#include <optional>

#include "launcher/events/event.hpp"
#include "launcher/job/spec.hpp"
#include "launcher/output/sinks.hpp"

namespace idistrun::events {

// A success waits until flush(), since lost output can still turn it into a failure, but for a second at most.
class LogSink {
 public:
  LogSink(const job::JobSpec& spec, output::OutputSinks& sinks, int descriptor);

  void take(const JobEvent& event);
  void flush();

 private:
  void write(const JobEvent& event);

  const job::JobSpec& spec_;
  output::OutputSinks& sinks_;
  std::shared_ptr<output::Destination> file_;
  std::optional<Finished> success_;
  net::Alarm alarm_;
};

}  // namespace idistrun::events
