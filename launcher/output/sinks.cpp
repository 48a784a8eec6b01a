#include "launcher/output/sinks.hpp"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <boost/asio/post.hpp>
#include <csignal>
#include <system_error>
#include <utility>

#include "runtime/base/exit_codes.hpp"
#include "runtime/base/signal_names.hpp"

namespace idistrun::output {
namespace {

namespace codes = idist::exit_codes;
using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds stall_timeout{5};

bool are_one_file(int first, int second) {
  struct stat a{}, b{};
  return fstat(first, &a) == 0 && fstat(second, &b) == 0 && a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

}  // namespace

Console::Console(const boost::asio::any_io_executor& executor, int descriptor, Writer& writer)
    : descriptor_(descriptor),
      is_own_terminal_(isatty(descriptor) != 0),
      writer_(writer),
      destination_(std::make_shared<Destination>(descriptor, descriptor == STDOUT_FILENO ? "stdout" : "stderr")),
      alarm_(executor, [this] {
        merger_.tick(Clock::now(), due_);
        write_due();
      }) {}

WindowSize Console::window_size() const {
  winsize size{};
  ioctl(descriptor_, TIOCGWINSZ, &size);
  return remote_size_.value_or(WindowSize{size.ws_row, size.ws_col});
}

void Console::add(Source source, std::string_view bytes, const std::string& tag) {
  if (is_terminal()) merger_.resize(window_size());
  has_output_ = true;
  merger_.add(source, bytes, Clock::now(), due_, tag);
  write_due();
}

void Console::note_echo(Source source, std::string_view line) {
  merger_.note_echo(source, line, Clock::now(), due_);
  write_due();
}

void Console::close(Source source) {
  merger_.close(source, Clock::now(), due_);
  write_due();
}

void Console::interject(std::string_view lines) {
  if (is_terminal()) merger_.resize(window_size());
  merger_.interject(lines, due_);
  write_due(message_queue_limit);
}

void Console::insert(std::string_view bytes) { writer_.write(destination_, bytes, message_queue_limit); }

void Console::check_file() {
  if (has_output_) insert({});
}

std::string Console::take_open_line() {
  open_line_piece_ = 1;
  return std::exchange(due_, {});
}

void Console::write_due(std::size_t limit) {
  const std::size_t open_line = due_.size() - (due_.rfind('\n') + 1);
  const std::size_t size = due_.size() - open_line % open_line_piece_;
  if (size > 0) writer_.write(destination_, std::string_view(due_).substr(0, size), limit);
  due_.erase(0, size);
  alarm_.set(merger_.deadline());
}

OutputSinks::OutputSinks(const boost::asio::any_io_executor& executor, std::function<void(const std::string&)> warn)
    : executor_(executor), warn_(std::move(warn)), stall_alarm_(executor, [this] { check_progress(); }) {
  out_ = std::make_shared<Console>(executor, STDOUT_FILENO, start(stdout_));
  err_ = are_one_file(STDOUT_FILENO, STDERR_FILENO)
             ? out_
             : std::make_shared<Console>(executor, STDERR_FILENO, start(stderr_));
}

Writer& OutputSinks::start(Slot& slot) {
  if (slot) return *slot;
  slot = std::make_unique<Writer>(Writer::Handlers{
      .emptied = [this] { boost::asio::post(executor_, [this] { on_emptied(); }); },
      .failed =
          [this, &slot](const std::string& name, int error) {
            boost::asio::post(executor_, [this, &slot, name, error] { on_failed(slot.get(), name, error); });
          }});
  return *slot;
}

std::vector<Writer*> OutputSinks::writers() const {
  std::vector started{stdout_.get(), stderr_.get(), files_.get(), events_.get()};
  std::erase_if(started, [this](const Writer* writer) { return !writer || given_up_.contains(writer); });
  return started;
}

bool OutputSinks::is_full(Writer& writer, bool is_ending) {
  return writer.is_full(is_ending || stop_signal_ != 0 ? ending_pause_size : queue_pause_size);
}

void OutputSinks::flush(std::function<void()> done) {
  flushed_ = std::move(done);
  out_->check_file();
  err_->check_file();
  written_at_last_check_.reset();
  if (stop_signal_ != 0) check_progress();
  boost::asio::post(executor_, [this] { on_emptied(); });
}

void OutputSinks::hear_stop_signal(int signal) {
  const bool is_first = std::exchange(stop_signal_, signal) == 0;
  resume_waiting();
  if (flushed_) is_first ? check_progress() : give_up();
}

bool OutputSinks::holds_output(const Writer* writer) const {
  const auto feeds_it = [&](Console& console) { return &console.writer() == writer && console.has_output(); };
  return writer == files_.get() || feeds_it(*out_) || feeds_it(*err_);
}

std::optional<OutputLoss> OutputSinks::loss() const {
  const auto first = std::ranges::find_if(failures_, [this](const auto& each) { return holds_output(each.first); });
  return first == failures_.end() ? std::nullopt : std::optional(first->second);
}

void OutputSinks::resume_waiting() {
  for (const auto& resume : std::exchange(waiting_, {})) resume();
}

void OutputSinks::on_emptied() {
  resume_waiting();
  if (!flushed_ || !std::ranges::all_of(writers(), &Writer::is_empty)) return;
  // A writer reports a failure before it turns empty, so any such report is queued ahead of this second look.
  boost::asio::post(executor_, [this] {
    if (flushed_ && std::ranges::all_of(writers(), &Writer::is_empty)) std::exchange(flushed_, nullptr)();
  });
}

void OutputSinks::on_failed(const Writer* writer, const std::string& name, int error) {
  const std::string reason = error == EPIPE     ? "its reader has gone"
                             : error == ENOBUFS ? "it is too slow, and 64 MiB are waiting"
                             : error == EMFILE  ? "too many open files (ulimit -n)"
                                                : std::generic_category().message(error);
  const std::string cause = fmt::format("cannot write to {}: {}", name, reason);
  failures_.emplace_back(writer,
                         OutputLoss{error == EPIPE ? codes::of_signal(SIGPIPE) : codes::launcher_failure, cause});
  if (flushed_ && holds_output(writer)) return;  // Whoever waits for the flush asks for the loss.
  warn_(cause + "; the job goes on, and what cannot be written is dropped");
}

void OutputSinks::check_progress() {
  if (!flushed_) return;
  std::uint64_t written = 0;
  for (Writer* writer : writers()) written += writer->bytes_written();
  if (std::exchange(written_at_last_check_, written) == written) return give_up();
  stall_alarm_.set(Clock::now() + stall_timeout);
}

void OutputSinks::give_up() {
  for (Writer* writer : writers()) {
    if (writer->is_empty()) continue;
    given_up_.insert(writer);
    const std::string name = writer == stdout_.get() ? "stdout" : writer == stderr_.get() ? "stderr" : "a log file";
    failures_.emplace_back(
        writer, OutputLoss{codes::of_signal(stop_signal_), fmt::format("{} ended the wait for {} to take the rest",
                                                                       idist::signal_name(stop_signal_), name)});
  }
  std::exchange(flushed_, nullptr)();
}

}  // namespace idistrun::output
