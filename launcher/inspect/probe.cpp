#include "launcher/inspect/probe.hpp"

#include <utility>

namespace idistrun::inspect {

std::optional<process::Vitals> Probe::vitals() const {
  const auto vitals = has_hung_up_ ? std::nullopt : process::read_vitals(pid_);
  return vitals && vitals->birth == birth_ ? vitals : std::nullopt;
}

bool Probe::can_run() const {
  const auto now = vitals();
  return now && !now->is_stopped();
}

void Probe::restart_wait() {
  if (waiting_since_) waiting_since_ = Time::clock::now();
}

void Probe::observe(std::uint64_t calls, std::uint64_t heartbeats, bool waits) {
  const Time now = heard_ = Time::clock::now();
  const bool has_called = std::exchange(calls_, calls) != calls;
  if (std::exchange(heartbeats_, heartbeats) != heartbeats || has_called) progressed_ = now;
  if (has_called || !waiting_since_) waiting_since_ = now;
  if (!waits) waiting_since_.reset();
}

}  // namespace idistrun::inspect
