// What the launcher itself has to say: to people on stderr, and to programs in the event log.
// A launcher that has a remote launcher reports to that, in place of speaking to people.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "launcher/control/input.hpp"
#include "launcher/control/reports.hpp"
#include "launcher/diagnosis/finding.hpp"
#include "launcher/job/spec.hpp"
#include "launcher/output/sinks.hpp"
#include "launcher/process/descendants.hpp"
#include "rendezvous/protocol/messages.hpp"

namespace idistrun::events {

inline constexpr int event_format_version = 1;

class Journal {
 public:
  // `events` is an open descriptor, or -1.
  Journal(const job::JobSpec& spec, output::OutputSinks& sinks, int events);

  void detail(const std::string& text);
  void inform(const std::string& text);
  void warn(const std::string& text);
  // For a warning that every node has.
  void announce(const std::string& text);
  // Whatever the verbosity.
  void say(const std::string& text, bool highlight = false);

  void launched();
  void joined(const std::string& host, int workers);
  void generation_started(const membership::Start& start);
  void worker_started(int rank, int pid);
  void worker_ended(const diagnosis::Finding& finding, const process::Exit& exit);
  void signalled(int signal);
  void took_input(const control::InputProgress& progress);
  void parting();
  void finished(const membership::Finish& result);
  // Waits until all is written. `done` gets `code`, or another in place of 0 if output has been lost.
  void close(int code, std::function<void(int code)> done);

 private:
  struct Fields;

  void report_upstream(control::NodeReport::Kind kind, const std::string& text = {}, int code = 0);
  void record_verdict();
  void tell_of_loss(const output::OutputLoss& loss, bool has_succeeded);
  void record(const char* event, const Fields& fields);

  const job::JobSpec& spec_;
  output::OutputSinks& sinks_;
  std::shared_ptr<output::Destination> events_;
  std::optional<membership::Finish> unrecorded_;
  net::Alarm record_alarm_;
  int generation_ = 0;
  bool joined_ = false;
  bool coordinates_ = false;
  bool started_ = false;
};

}  // namespace idistrun::events
