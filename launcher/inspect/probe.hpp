// The agent's view into one process of a worker: through its progress page, or through the hook in its Python.
#pragma once

#include <boost/asio/local/stream_protocol.hpp>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "launcher/diagnosis/testimony.hpp"
#include "launcher/process/vitals.hpp"

namespace idistrun::inspect {

using LocalSocket = boost::asio::local::stream_protocol::socket;

inline double seconds_since(std::chrono::steady_clock::time_point time) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - time).count();
}

class Probe {
 public:
  using Time = std::chrono::steady_clock::time_point;

  struct Answer {
    diagnosis::SelfReport said;
    bool is_current = false;
    bool has_current_stack = false;
    std::vector<std::uint64_t> addresses;  // a native stack, which has yet to be named
  };

  explicit Probe(const process::Vitals& vitals) : pid_(vitals.pid), birth_(vitals.birth) {}
  Probe(const Probe&) = delete;
  Probe& operator=(const Probe&) = delete;
  virtual ~Probe() = default;

  pid_t pid() const { return pid_; }

  // Nothing once the process has ended, or is no longer connected to us.
  std::optional<process::Vitals> vitals() const {
    const auto vitals = has_hung_up_ ? std::nullopt : process::read_vitals(pid_);
    return vitals && vitals->birth == birth_ ? vitals : std::nullopt;
  }

  // If not, it stays after an exec, and has nothing to do with the new program.
  virtual bool ends_at_exec() const = 0;
  // Whether it can make calls at all, and so is worth a regular pulse().
  virtual bool has_pulse() const = 0;
  // Brings the times below up to date, at once or soon.
  virtual void pulse() = 0;
  Time progressed() const { return progressed_; }
  Time heard() const { return heard_; }
  std::optional<Time> waiting_since() const { return waiting_since_; }

  // For a time in which it could not run, or we could not look.
  void restart_wait() {
    if (waiting_since_) waiting_since_ = Time::clock::now();
  }

  // After ask(), call is_ready() at short intervals. It turns true within a few seconds, answer or not.
  virtual void ask(bool for_stack) = 0;
  virtual bool is_ready() = 0;
  virtual Answer answer() const = 0;

  // Reads what the process has said unasked, also after its end.
  virtual void catch_up() {}
  const std::optional<diagnosis::UncaughtException>& exception() const { return exception_; }
  const std::string& crash() const { return crash_; }

 protected:
  void observe(std::uint64_t calls, std::uint64_t heartbeats, bool waits) {
    const Time now = heard_ = Time::clock::now();
    const bool has_called = std::exchange(calls_, calls) != calls;
    if (std::exchange(heartbeats_, heartbeats) != heartbeats || has_called) progressed_ = now;
    if (has_called || !waiting_since_) waiting_since_ = now;
    if (!waits) waiting_since_.reset();
  }

  void hang_up() { has_hung_up_ = true; }
  void note_exception(std::optional<diagnosis::UncaughtException> exception) { exception_ = std::move(exception); }
  void note_crash(std::string_view line) {
    constexpr std::size_t limit = std::size_t{1} << 20;
    if (crash_.size() < limit) crash_.append(line).push_back('\n');
  }

  bool can_run() const {
    const auto now = vitals();
    return now && !now->is_stopped();
  }

 private:
  pid_t pid_;
  std::uint64_t birth_;
  bool has_hung_up_ = false;
  std::uint64_t calls_ = 0;
  std::uint64_t heartbeats_ = 0;
  Time heard_;
  Time progressed_;
  std::optional<Time> waiting_since_;
  std::optional<diagnosis::UncaughtException> exception_;
  std::string crash_;
};

// Maps a worker's shared memory. Null unless it has this size for good.
void* map_page(int memory, std::size_t size);
// Null if `memory` is no progress page.
std::shared_ptr<Probe> make_page_probe(const process::Vitals& vitals, int memory);

struct PythonHandlers {
  std::function<void()> woke;  // has_pulse() has turned true
  std::function<void(std::string_view reason)> cannot_look;
  std::function<void(bool waits_for_threads)> exiting;  // its script has ended
  std::function<void()> hung_up;
};
std::shared_ptr<Probe> make_python_probe(const process::Vitals& vitals, LocalSocket socket, PythonHandlers handlers);

}  // namespace idistrun::inspect
