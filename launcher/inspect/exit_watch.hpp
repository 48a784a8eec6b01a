// Fails the job when a Python worker has raised and does not exit, since the other ranks would wait for it for ever.
#pragma once

#include <map>

#include "launcher/inspect/probe.hpp"
#include "launcher/workers/worker_group.hpp"

namespace idistrun::inspect {

// Must live as long as the event loop runs.
class ExitWatch {
 public:
  ExitWatch(const boost::asio::any_io_executor& executor, cli::Duration grace, workers::WorkerGroup& workers)
      : grace_(grace), workers_(workers), alarm_(executor, [this] { look(); }) {}

  void begin() { exiting_.clear(); }

  // Exit handlers, which upload a log or save a model, get the whole grace. Threads get it only while they write.
  void watch(const std::shared_ptr<Probe>& probe, bool waits_for_threads) {
    const Time now = Time::clock::now();
    Exiting& exiting =
        exiting_.try_emplace(probe->pid(), Exiting{probe, now + grace_, now + thread_time}).first->second;
    if (!waits_for_threads) exiting.patience_end = exiting.grace_end;
    if (!std::exchange(is_looking_, true)) alarm_.set(now + period);
  }

 private:
  using Time = Probe::Time;
  struct Exiting {
    std::weak_ptr<Probe> probe;
    Time grace_end;
    Time patience_end;
    std::optional<double> bytes_written;
  };

  static constexpr std::chrono::seconds period{1}, thread_time{3};
  static constexpr double least_bytes_saved = 256 << 10;  // in a period

  void look() {
    const Time now = Time::clock::now();
    bool is_overdue = false;
    std::erase_if(exiting_, [&](auto& entry) {
      auto& [pid, exiting] = entry;
      const auto probe = exiting.probe.lock();
      const auto vitals = probe ? probe->vitals() : std::nullopt;
      if (!vitals) return true;
      const double written = process::read_effort(pid).bytes_written;
      if (written - std::exchange(exiting.bytes_written, written).value_or(written) >= least_bytes_saved ||
          vitals->state == 'D') {
        exiting.patience_end = std::max(exiting.patience_end, now + thread_time);
      }
      is_overdue |= now >= std::min(exiting.patience_end, exiting.grace_end);
      return false;
    });
    if (is_overdue) exiting_.clear();
    is_looking_ = !exiting_.empty();
    if (is_looking_) alarm_.set(now + period);
    if (is_overdue) workers_.fail_unexited();
  }

  cli::Duration grace_;
  workers::WorkerGroup& workers_;
  net::Alarm alarm_;
  std::map<pid_t, Exiting> exiting_;
  bool is_looking_ = false;
};

}  // namespace idistrun::inspect
