// Everything that the agent writes to: its stdout and stderr, the log files and the event log.
// Each has its own writer, so none can hold up another, or the event loop.
#pragma once

#include <unistd.h>

#include <boost/asio/any_io_executor.hpp>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "launcher/output/line_merger.hpp"
#include "launcher/output/writer.hpp"
#include "rendezvous/net/alarm.hpp"

namespace idistrun::output {

// Our stdout or stderr, or both if they are one file.
class Console {
 public:
  using Source = LineMerger::Source;

  Console(const boost::asio::any_io_executor& executor, int descriptor, Writer& writer);

  bool is_terminal() const { return is_own_terminal_ || remote_size_; }
  // It leads to a remote launcher's terminal.
  void stand_for_terminal(WindowSize size) { remote_size_ = size; }
  WindowSize window_size() const;
  Writer& writer() { return writer_; }
  // Whether any worker has written to it.
  bool has_output() const { return has_output_; }

  Source open(bool prompts) { return merger_.open(prompts); }
  // Only a terminal takes a tag.
  void add(Source source, std::string_view bytes, const std::string& tag = {});
  void note_echo(Source source, std::string_view line);
  void close(Source source);
  void interject(std::string_view lines);
  // For bytes that our reader takes out again, and that so need not start on a line of their own.
  void insert(std::string_view bytes);
  void check_file();

  // From now on, an unfinished line is written only in whole pieces of this size.
  void hold_open_line(std::size_t piece_size) { open_line_piece_ = piece_size; }
  // Ends that, and returns what is held.
  std::string take_open_line();

 private:
  void write_due(std::size_t limit = queue_limit);

  int descriptor_;
  bool is_own_terminal_;
  std::optional<WindowSize> remote_size_;
  Writer& writer_;
  std::shared_ptr<Destination> destination_;
  LineMerger merger_;
  net::Alarm alarm_;
  std::string due_;
  std::size_t open_line_piece_ = 1;
  bool has_output_ = false;
};

// Why some of the workers' output did not arrive, and what a job that has otherwise succeeded returns for that.
struct OutputLoss {
  int code = 0;
  std::string cause;
};

// Lives until the process exits, as its writers do.
class OutputSinks {
 public:
  OutputSinks(const boost::asio::any_io_executor& executor, std::function<void(const std::string&)> warn);

  const boost::asio::any_io_executor& executor() const { return executor_; }
  Console& out() { return *out_; }
  Console& err() { return *err_; }
  // One connection has to carry all that a terminal shows, or its order would be lost.
  Console& workers_err() { return out_->is_terminal() && !isatty(STDOUT_FILENO) ? *out_ : *err_; }
  Writer& files() { return start(files_); }
  Writer& events() { return start(events_); }

  // A worker that `is_ending` gets more room, so that it is not killed while it waits to say its last words.
  bool is_full(Writer& writer, bool is_ending);
  // For a caller that found a writer full. `resume` is called once there may be room.
  void wait_for_room(std::function<void()> resume) { waiting_.push_back(std::move(resume)); }
  bool is_holding_back() const { return !waiting_.empty(); }

  // Calls `done` when all has been written, however long that takes, unless there is a stop signal.
  void flush(std::function<void()> done);
  // From now on, flush gives up when writing makes no progress for some seconds, or at one more such signal.
  void hear_stop_signal(int signal);

  // The first loss of the workers' output. The event log and the launcher's own messages do not count.
  std::optional<OutputLoss> loss() const;

 private:
  using Slot = std::unique_ptr<Writer>;

  Writer& start(Slot& slot);
  std::vector<Writer*> writers() const;
  bool holds_output(const Writer* writer) const;
  void resume_waiting();
  void on_emptied();
  void on_failed(const Writer* writer, const std::string& name, int error);
  void check_progress();
  void give_up();

  boost::asio::any_io_executor executor_;
  std::function<void(const std::string&)> warn_;
  Slot stdout_, stderr_, files_, events_;
  std::shared_ptr<Console> out_, err_;
  std::vector<std::function<void()>> waiting_;
  std::vector<std::pair<const Writer*, OutputLoss>> failures_;  // at most two for each writer

  std::function<void()> flushed_;
  int stop_signal_ = 0;
  net::Alarm stall_alarm_;
  std::optional<std::uint64_t> written_at_last_check_;
  std::set<const Writer*> given_up_;
};

}  // namespace idistrun::output
