// Everything that the agent writes to: its stdout and stderr, the log files and the event log.
// Each has its own writer, so none can hold up another, or the event loop.
#pragma once

#include <boost/asio/any_io_executor.hpp>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "launcher/output/line_merger.hpp"
#include "launcher/output/writer.hpp"
#include "rendezvous/net/alarm.hpp"

namespace idistrun::agent {

// Our stdout or stderr, or both if they are one file.
class Console {
 public:
  using Source = output::LineMerger::Source;

  Console(const boost::asio::any_io_executor& executor, int descriptor, output::Writer& writer);

  int descriptor() const { return descriptor_; }
  bool is_terminal() const { return terminal_; }
  bool is_full() { return writer_.is_full(); }

  Source open(bool prompts) { return merger_.open(prompts); }
  void add(Source source, std::string_view bytes);
  void close(Source source);
  void interject(std::string_view lines);

 private:
  void write_due();

  int descriptor_;
  bool terminal_;
  output::Writer& writer_;
  std::shared_ptr<output::Destination> destination_;
  output::LineMerger merger_;
  net::Alarm alarm_;
  std::string due_;
};

// Lives until the process exits, as its writers do.
class Outlets {
 public:
  Outlets(const boost::asio::any_io_executor& executor, std::function<void(const std::string&)> warn);

  Console& out() { return *out_; }
  Console& err() { return *err_; }
  output::Writer& files() { return start(files_); }
  output::Writer& events() { return start(events_); }

  // For a caller that found an outlet full. `resume` is called once any of them has emptied.
  void wait_for_room(std::function<void()> resume) { waiting_.push_back(std::move(resume)); }

  // Calls `done` when all has been written, or unless `patient`, when writing has made no progress for some seconds.
  void flush(bool patient, std::function<void()> done);

 private:
  using Slot = std::unique_ptr<output::Writer>;

  output::Writer& start(Slot& slot);
  std::vector<output::Writer*> writers() const;
  void on_emptied();
  void on_failed(const std::string& name, int error);
  void check_progress();

  boost::asio::any_io_executor executor_;
  std::function<void(const std::string&)> warn_;
  Slot stdout_, stderr_, files_, events_;
  std::shared_ptr<Console> out_, err_;
  std::vector<std::function<void()>> waiting_;

  std::function<void()> flushed_;
  net::Alarm stall_alarm_;
  std::optional<std::uint64_t> written_at_last_check_;
};

}  // namespace idistrun::agent
