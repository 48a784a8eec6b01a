// What a worker and its launcher tell each other while the job runs.
#pragma once

#include <chrono>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <utility>

#pragma GCC visibility push(default)
namespace idist {

// Collective. Turns true on all ranks at the same call, once any of them has had SIGTERM or SIGUSR1, and stays true.
// From the first call on, those signals no longer end the process.
bool stop_requested();

// Tells the launcher that long local work is progress, so that the ranks which wait for this one are no hang.
// Cheap, and safe from any thread. Does nothing under other launchers.
void heartbeat();
// The same, with a step and numbers for --status and --report, as in heartbeat(step, {{"loss", loss}}).
// From the first such call until main returns, it is a hang if this rank sends no heartbeat, even while it is busy.
void heartbeat(std::int64_t step, std::initializer_list<std::pair<std::string_view, double>> numbers = {});

// Names a phase in reports, for as long as it lives. With a timeout, that takes the place of the job's hang limits, and
// the job fails if the phase lasts longer.
class [[nodiscard]] Section {
 public:
  explicit Section(std::string_view name, std::chrono::duration<double> timeout = {});
  Section(const Section&) = delete;
  Section& operator=(const Section&) = delete;
  ~Section();

 private:
  std::uint64_t serial_ = 0;
};

inline Section section(std::string_view name, std::chrono::duration<double> timeout = {}) {
  return Section(name, timeout);
}

}  // namespace idist
#pragma GCC visibility pop
