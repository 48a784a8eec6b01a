// Says once if a worker runs PyTorch or JAX and we cannot see all that it waits for.
#pragma once

#include <fmt/format.h>

#include "launcher/process/descendants.hpp"
#include "launcher/workers/worker_group.hpp"

namespace idistrun::inspect {

// Must live as long as the event loop runs.
class BlindSpotWatch {
 public:
  BlindSpotWatch(const boost::asio::any_io_executor& executor, const job::HangSpec& spec, events::Journal& journal,
                 const workers::WorkerGroup& workers, std::function<bool(int local_rank)> has_hook)
      : spec_(spec), journal_(journal), workers_(workers), has_hook_(std::move(has_hook)), alarm_(executor, [this] {
          look();
        }) {}

  void begin() {
    pause_ = std::min<cli::Duration>(spec_.warn.value_or(first_pause), first_pause);
    if (spec_.hooks_python && !has_warned_) alarm_.set(net::Alarm::Time::clock::now() + pause_);
  }

  void warn(pid_t pid, std::string_view reason) {
    if (std::exchange(has_warned_, true)) return;
    journal_.warn(
        fmt::format("cannot see what the Python worker with pid {} waits for, so its hangs may go unreported\n    {}",
                    pid, reason));
  }

 private:
  static constexpr std::chrono::seconds first_pause{10}, longest_pause{600};
  static constexpr std::size_t maps_limit = std::size_t{4} << 20;

  void look() {
    std::set<pid_t> sessions;
    for (int local_rank = 0; local_rank < std::ssize(workers_.started()); ++local_rank) {
      if (!has_hook_(local_rank)) sessions.insert(workers_.started()[local_rank].pid);
    }
    if (workers_.is_stopping() || workers_.is_idle() || has_warned_ || pause_ > longest_pause) return;
    alarm_.set(net::Alarm::Time::clock::now() + (pause_ *= 2));
    if (sessions.empty()) return;
    for (const process::Vitals& each : process::descendants()) {
      // A process that waits for a file server may hold the lock on its mappings.
      if (!sessions.contains(each.session) || each.state == 'D') continue;
      const std::string maps = process::peek_file(fmt::format("/proc/{}/maps", each.pid), maps_limit);
      const bool has_jax = maps.find("/jaxlib/") != std::string::npos;
      if (!has_jax && maps.find("/libtorch_python.so") == std::string::npos) continue;
      return warn(each.pid,
                  fmt::format("it has not loaded idistrun's hook{}: start Python without -I, -E or -S, and let wrapper "
                              "scripts add to PYTHONPATH without testing or replacing it; --no-inspect hides this",
                              has_jax ? ", which also tells JAX its rank" : ""));
    }
  }

  const job::HangSpec& spec_;
  events::Journal& journal_;
  const workers::WorkerGroup& workers_;
  std::function<bool(int)> has_hook_;
  net::Alarm alarm_;
  cli::Duration pause_{};
  bool has_warned_ = false;
};

}  // namespace idistrun::inspect
