#include "launcher/inspect/watchdog.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <csignal>
#include <nlohmann/json.hpp>

#include "launcher/output/message.hpp"
#include "launcher/process/vitals.hpp"
#include "runtime/base/exit_codes.hpp"
#include "runtime/base/signal_names.hpp"

namespace idistrun::inspect {
namespace {

constexpr std::chrono::milliseconds check_interval{100};
constexpr std::size_t pipe_capacity = 65536;
constexpr std::size_t request_limit = 4096;  // as the client's
constexpr std::size_t timer_limit = 65536;

// 0 unless it is a number from 1 to `highest`.
int positive(const nlohmann::json& number, int highest) {
  return number.is_number_integer() && number > 0 && number <= highest ? number.get<int>() : 0;
}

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
  request_.clear();
  timers_.clear();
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
  for (const char byte : std::string_view(bytes.data(), std::max<ssize_t>(size, 0))) {
    if (byte == '\n') {
      take_request();
    } else if (request_.size() < request_limit) {
      request_ += byte;
    }
  }
}

// PyTorch's FileTimerClient sets and releases a timer with one line of JSON each. Other lines are skipped.
void Watchdog::take_request() try {
  const auto request = nlohmann::json::parse(std::exchange(request_, {}));
  const std::pair key(positive(request.at("pid"), INT_MAX), request.at("scope_id").get<std::string>());
  const Timer timer{request.at("expiration_time").get<double>(), positive(request.at("signal"), NSIG - 1)};
  timers_.erase(key);
  // A time below zero releases the timer, and one without a signal ends nothing.
  if (key.first != 0 && timer.expiry >= 0 && timer.signal != 0 && timers_.size() < timer_limit) timers_[key] = timer;
} catch (const nlohmann::json::exception&) {
  return;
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
  std::multimap<double, std::pair<pid_t, std::string>> expired;  // the earliest is blamed
  for (const auto& [key, timer] : timers_) {
    if (timer.expiry <= now.count()) expired.emplace(timer.expiry, key);
  }
  for (const auto& [_, key] : expired) {
    const auto& [pid, scope] = key;
    const int signal = timers_.extract(key).mapped().signal;
    const auto local_rank = workers_.local_rank_of(pid);
    if (!local_rank) continue;
    kill(pid, signal);
    fail(workers_.started()[*local_rank].rank, pid,
         fmt::format("hung past its timer '{}', and was sent {}", output::one_line(scope), idist::signal_name(signal)));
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

void Watchdog::fail(int rank, pid_t pid, std::string what) {
  workers_.fail({.cause = diagnosis::Cause::watchdog,
                 .rank = rank,
                 .pid = pid,
                 .exit_code = idist::exit_codes::time_limit,
                 .what = std::move(what)});
}

}  // namespace idistrun::inspect
