// Turns events into reports (launcher/control/reports.hpp) for the remote launcher that has started this one.
#pragma once

#include <string>

#include "launcher/control/reports.hpp"
#include "launcher/events/event.hpp"
#include "launcher/job/spec.hpp"
#include "launcher/output/sinks.hpp"

namespace idistrun::events {

class UpstreamSink {
 public:
  using Kind = control::NodeReport::Kind;

  UpstreamSink(const job::JobSpec& spec, output::OutputSinks& sinks);

  void take(const JobEvent& event);
  void send(Kind kind, const std::string& text = {}, int code = 0);
  void send_status(int round, std::string_view answer);
  // Whether so much waits for the remote launcher that answers would only pile up.
  bool is_backed_up();
  // Under srun, once all output is written.
  void end_streams();

 private:
  const job::JobSpec& spec_;
  const job::ControlAddress& address_;
  output::OutputSinks& sinks_;
  bool has_joined_ = false;
  bool coordinates_ = false;
  bool has_started_ = false;
};

}  // namespace idistrun::events
