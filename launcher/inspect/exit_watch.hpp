// Fails the job when a Python worker has raised and does not exit, since the other ranks would wait for it for ever.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "launcher/inspect/probe.hpp"
#include "launcher/process/descendants.hpp"
#include "launcher/process/tcp_traffic.hpp"
#include "launcher/workers/worker_group.hpp"

namespace idistrun::inspect {

// Must live as long as the event loop runs.
class ExitWatch {
 public:
  ExitWatch(const boost::asio::any_io_executor& executor, cli::Duration grace, workers::WorkerGroup& workers,
            std::function<bool()> is_debugging)
      : grace_(grace),
        workers_(workers),
        is_debugging_(std::move(is_debugging)),
        alarm_(executor, [this] { look(); }) {}

  void begin() { exiting_.clear(); }

  // Exit handlers, which upload a log or save a model, get the whole grace. Threads get it only while the worker writes
  // or sends.
  void watch(const std::shared_ptr<Probe>& probe, pid_t worker, bool waits_for_threads) {
    const Time now = Time::clock::now();
    Exiting& exiting =
        exiting_.try_emplace(probe->pid(), Exiting{probe, worker, now + grace_, now + thread_time}).first->second;
    if (!waits_for_threads) exiting.patience_end = exiting.grace_end;
    if (!std::exchange(is_looking_, true)) alarm_.set(now + period);
  }

 private:
  using Time = Probe::Time;
  struct Exiting {
    std::weak_ptr<Probe> probe;
    pid_t worker;
    Time grace_end;
    Time patience_end;
    std::optional<double> bytes_written;
  };

  static constexpr std::chrono::seconds period{1}, thread_time{3};
  static constexpr double least_bytes_saved = 256 << 10;  // in a period

  // By worker. When all ranks have raised, the node's processes and connections are still listed only once.
  std::map<pid_t, double> bytes_written() const {
    std::map<pid_t, double> bytes;
    for (const auto& [_, exiting] : exiting_) bytes[exiting.worker] = 0;
    const process::TcpTraffic traffic;
    for (const process::Vitals& each : process::descendants()) {
      if (bytes.contains(each.session))
        bytes[each.session] += process::read_effort(each.pid).bytes_written + traffic.of(each.pid).sent;
    }
    return bytes;
  }

  void look() {
    const Time now = Time::clock::now();
    const std::map<pid_t, double> bytes = bytes_written();
    bool is_overdue = false;
    std::vector<pid_t> ended;
    for (auto& [pid, exiting] : exiting_) {
      const auto probe = exiting.probe.lock();
      const auto vitals = probe ? probe->vitals() : std::nullopt;
      if (!vitals) {
        ended.push_back(pid);
        continue;
      }
      if (is_debugging_()) exiting.grace_end = exiting.patience_end = now + grace_ + period;
      const double written = bytes.at(exiting.worker);
      if (written - std::exchange(exiting.bytes_written, written).value_or(written) >= least_bytes_saved ||
          vitals->state == 'D') {
        exiting.patience_end = std::max(exiting.patience_end, now + thread_time);
      }
      // A wrapper script may mean to go on after a Python that is no rank.
      const diagnosis::SelfReport said = probe->answer().said;
      const bool is_rank = pid == exiting.worker || said.joined || said.collectives > 0;
      is_overdue |= is_rank && now >= std::min(exiting.patience_end, exiting.grace_end);
    }
    for (const pid_t pid : ended) exiting_.erase(pid);
    if (is_overdue) exiting_.clear();
    is_looking_ = !exiting_.empty();
    if (is_looking_) alarm_.set(now + period);
    if (is_overdue) workers_.fail_unexited();
  }

  cli::Duration grace_;
  workers::WorkerGroup& workers_;
  std::function<bool()> is_debugging_;
  net::Alarm alarm_;
  std::map<pid_t, Exiting> exiting_;
  bool is_looking_ = false;
};

}  // namespace idistrun::inspect
