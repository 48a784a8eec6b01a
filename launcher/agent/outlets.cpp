#include "launcher/agent/outlets.hpp"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <boost/asio/post.hpp>
#include <system_error>
#include <utility>

namespace idistrun::agent {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds stall_patience{5};

bool are_one_file(int first, int second) {
  struct stat a{}, b{};
  return fstat(first, &a) == 0 && fstat(second, &b) == 0 && a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

}  // namespace

Console::Console(const boost::asio::any_io_executor& executor, int descriptor, output::Writer& writer)
    : descriptor_(descriptor),
      terminal_(isatty(descriptor) != 0),
      writer_(writer),
      destination_(
          std::make_shared<output::Destination>(descriptor, descriptor == STDOUT_FILENO ? "stdout" : "stderr")),
      merger_(terminal_),
      alarm_(executor, [this] {
        merger_.tick(Clock::now(), due_);
        write_due();
      }) {}

void Console::add(Source source, std::string_view bytes) {
  merger_.add(source, bytes, Clock::now(), due_);
  write_due();
}

void Console::close(Source source) {
  merger_.close(source, Clock::now(), due_);
  write_due();
}

void Console::interject(std::string_view lines) {
  merger_.interject(lines, due_);
  write_due();
}

void Console::write_due() {
  if (!due_.empty()) writer_.write(destination_, due_);
  due_.clear();
  alarm_.set(merger_.deadline());
}

Outlets::Outlets(const boost::asio::any_io_executor& executor, std::function<void(const std::string&)> warn)
    : executor_(executor), warn_(std::move(warn)), stall_alarm_(executor, [this] { check_progress(); }) {
  out_ = std::make_shared<Console>(executor, STDOUT_FILENO, start(stdout_));
  err_ = are_one_file(STDOUT_FILENO, STDERR_FILENO)
             ? out_
             : std::make_shared<Console>(executor, STDERR_FILENO, start(stderr_));
}

output::Writer& Outlets::start(Slot& slot) {
  if (slot) return *slot;
  auto writer = std::make_unique<output::Writer>(output::Writer::Handlers{
      .emptied = [this] { boost::asio::post(executor_, [this] { on_emptied(); }); },
      .failed = [this](const std::string& name,
                       int error) { boost::asio::post(executor_, [this, name, error] { on_failed(name, error); }); }});
  writer->start();
  slot = std::move(writer);
  return *slot;
}

std::vector<output::Writer*> Outlets::writers() const {
  std::vector started{stdout_.get(), stderr_.get(), files_.get(), events_.get()};
  std::erase(started, nullptr);
  return started;
}

void Outlets::flush(bool patient, std::function<void()> done) {
  flushed_ = std::move(done);
  if (!patient) check_progress();
  boost::asio::post(executor_, [this] { on_emptied(); });
}

void Outlets::on_emptied() {
  for (const auto& resume : std::exchange(waiting_, {})) resume();
  if (!flushed_ || !std::ranges::all_of(writers(), &output::Writer::is_empty)) return;
  // A writer reports a failure before it turns empty, so any such report is queued ahead of this second look.
  boost::asio::post(executor_, [this] {
    if (flushed_ && std::ranges::all_of(writers(), &output::Writer::is_empty)) std::exchange(flushed_, nullptr)();
  });
}

void Outlets::on_failed(const std::string& name, int error) {
  const std::string reason = error == EPIPE     ? "its reader has gone"
                             : error == ENOBUFS ? "it is too slow, and 64 MiB are waiting"
                             : error == EMFILE  ? "too many open files (ulimit -n)"
                                                : std::generic_category().message(error);
  warn_(fmt::format("cannot write to {}: {}; the job goes on, and what cannot be written is dropped", name, reason));
}

void Outlets::check_progress() {
  std::uint64_t written = 0;
  for (output::Writer* writer : writers()) written += writer->bytes_written();
  if (std::exchange(written_at_last_check_, written) != written) {
    stall_alarm_.set(Clock::now() + stall_patience);
  } else if (flushed_) {
    std::exchange(flushed_, nullptr)();
  }
}

}  // namespace idistrun::agent
