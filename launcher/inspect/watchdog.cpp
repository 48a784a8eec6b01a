#include "launcher/inspect/watchdog.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>

#include "launcher/output/message.hpp"
#include "launcher/process/vitals.hpp"
#include "runtime/base/exit_codes.hpp"
#include "runtime/base/signal_names.hpp"

namespace idistrun::inspect {
namespace {

constexpr std::chrono::milliseconds check_interval{100};
constexpr std::size_t pipe_capacity = 65536;

}  // namespace

TimerFile::TimerFile(const job::WatchdogSpec& spec) {
  if (!spec.timer_file) return;
  const cli::Setting& file = *spec.timer_file;
  // An earlier job's pipe, or what mktemp made.
  if (struct stat old{}; lstat(file.value.c_str(), &old) == 0) {
    const bool is_empty_file = S_ISREG(old.st_mode) && old.st_size == 0;
    if (!S_ISFIFO(old.st_mode) && !is_empty_file) {
      file.reject("the timers' pipe would replace what is there; name a new file");
    }
    unlink(file.value.c_str());
  }
  if (mkfifo(file.value.c_str(), 0600) != 0) {
    file.reject("cannot make a pipe there: " + std::generic_category().message(errno));
  }
  path_ = file.value;
}

TimerFile::~TimerFile() {
  if (!path_.empty()) unlink(path_.c_str());
}

Watchdog::Watchdog(const boost::asio::any_io_executor& executor, const job::WatchdogSpec& spec,
                   workers::WorkerGroup& workers)
    : spec_(spec), workers_(workers), pipe_(executor), alarm_(executor, [this] { check(); }) {
  if (!spec.timer_file) return;
  // As a writer too, or the pipe would end each time that a client closes it.
  const int number = open(spec.timer_file->value.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC | O_NOFOLLOW);
  pipe_.assign(process::Descriptor(number, "open").release());
  await_requests();
}

void Watchdog::begin() {
  timers_ = {};
  asleep_since_.clear();
  if (spec_.timer_file || spec_.kernel_wait_limit) alarm_.set(Time::clock::now() + check_interval);
}

void Watchdog::await_requests() {
  pipe_.async_wait(boost::asio::posix::stream_descriptor::wait_read, [this](boost::system::error_code error) {
    if (error) return;
    read_requests();
    await_requests();
  });
}

void Watchdog::read_requests() {
  std::array<char, pipe_capacity> bytes;
  const ssize_t size = read(pipe_.native_handle(), bytes.data(), bytes.size());
  if (size > 0) timers_.take({bytes.data(), static_cast<std::size_t>(size)});
}

void Watchdog::check() {
  alarm_.set(Time::clock::now() + check_interval);
  if (spec_.timer_file) check_timers();
  if (spec_.kernel_wait_limit) check_sleepers();
}

void Watchdog::check_timers() {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  // A timer that was released in time must not fire because we were slow to hear of it.
  read_requests();
  for (const diagnosis::Timer& timer : timers_.remove_expired(now.count())) {
    const auto rank = rank_of(timer.pid);
    if (!rank) continue;
    kill(timer.pid, timer.signal);
    fail(*rank, timer.pid,
         fmt::format("hung past its timer '{}', and was sent {}", output::one_line(timer.scope),
                     idist::signal_name(timer.signal)));
  }
}

void Watchdog::check_sleepers() {
  const Time now = Time::clock::now();
  for (const workers::StartedWorker& worker : workers_.started()) {
    const auto vitals = workers_.is_alive(worker.pid) ? process::read_vitals(worker.pid) : std::nullopt;
    if (!vitals || vitals->state != 'D') {
      asleep_since_.erase(worker.pid);
    } else if (now - asleep_since_.try_emplace(worker.pid, now).first->second >= *spec_.kernel_wait_limit) {
      return fail(worker.rank, worker.pid,
                  "hung past TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT: it is stuck in the kernel, as on a disk or a "
                  "driver that does not answer");
    }
  }
}

// Each worker leads a session, which a descendant may have left.
std::optional<int> Watchdog::rank_of(pid_t pid) const {
  const auto& started = workers_.started();
  for (auto each = process::read_vitals(pid); each; each = process::read_vitals(each->parent)) {
    const auto worker = std::ranges::find(started, each->session, &workers::StartedWorker::pid);
    if (worker != started.end()) return worker->rank;
  }
  return std::nullopt;
}

void Watchdog::fail(int rank, pid_t pid, std::string what) {
  workers_.fail({.cause = diagnosis::Cause::watchdog,
                 .rank = rank,
                 .pid = pid,
                 .exit_code = idist::exit_codes::time_limit,
                 .what = std::move(what)});
}

}  // namespace idistrun::inspect
