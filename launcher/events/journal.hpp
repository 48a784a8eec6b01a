// All that the launcher itself has to say goes through here. It makes a typed event of what has happened, and hands
// that to three sinks: the console, the event log, and the remote launcher if there is one.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "launcher/diagnosis/finding.hpp"
#include "launcher/events/console_sink.hpp"
#include "launcher/events/log_sink.hpp"
#include "launcher/process/descendants.hpp"
#include "rendezvous/protocol/messages.hpp"

namespace idistrun::events {

class Journal {
 public:
  // `events` is an open descriptor, or -1.
  Journal(const job::JobSpec& spec, output::OutputSinks& sinks, int events);

  void emit(const JobEvent& event);
  void observe(std::function<void(const JobEvent&)> observer) { observer_ = std::move(observer); }

  // For the console only.
  void log(LogLevel level, const std::string& text) { console_.log(level, text); }
  void detail(const std::string& text) { log(LogLevel::debug, text); }
  void inform(const std::string& text) { log(LogLevel::info, text); }

  void warn(const std::string& text) { emit(Warned{.text = text}); }
  void warn(const membership::Reason& reason, bool is_of_job = false);
  // For a warning that every node has.
  void announce(const std::string& text) { emit(Warned{.text = text, .is_of_job = true}); }

  void generation_started(const membership::Start& start);
  void worker_started(int rank, int pid) { emit(WorkerStarted{generation_, rank, pid}); }
  void worker_ended(const diagnosis::Finding& finding, const process::Exit& exit);
  Finished finished(const membership::Finish& result);
  // Waits until all is written. `done` gets `code`, or another in place of 0 if output has been lost.
  void close(int code, std::function<void(int code)> done);

  // Only for a launcher that a remote launcher has started.
  UpstreamSink& upstream() { return upstream_.value(); }

 private:
  output::OutputSinks& sinks_;
  std::optional<UpstreamSink> upstream_;
  ConsoleSink console_;
  std::optional<LogSink> log_;
  std::function<void(const JobEvent&)> observer_;
  int generation_ = 0;
};

}  // namespace idistrun::events
