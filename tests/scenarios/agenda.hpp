// A simulated clock, and the one source of chance.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <random>
#include <stdexcept>

#include "rendezvous/protocol/messages.hpp"

namespace simulation {

using namespace idistrun::membership;
using namespace std::chrono_literals;

inline constexpr Time origin = Time() + 1h;

inline void require(bool holds, const char* invariant) {
  if (!holds) throw std::logic_error(invariant);
}

class Agenda {
 public:
  explicit Agenda(unsigned seed) : random_(seed) {}

  Time now() const { return now_; }
  Duration elapsed() const { return std::chrono::floor<Duration>(now_ - origin); }
  int below(int bound) { return static_cast<int>(random_() % bound); }
  Duration below(Duration bound) { return Duration(random_() % (bound.count() + 1)); }

  // What is due at one time happens in the order in which it was put down.
  void at(Time time, std::function<void()> action) { entries_.emplace(std::max(time, now_), std::move(action)); }
  void after(Duration delay, std::function<void()> action) { at(now_ + delay, std::move(action)); }

  void run() {
    while (!entries_.empty()) {
      auto next = entries_.extract(entries_.begin());
      now_ = next.key();
      require(now_ < origin + 3h, "the job ends");
      next.mapped()();
    }
  }

 private:
  std::mt19937 random_;
  std::multimap<Time, std::function<void()>> entries_;
  Time now_ = origin;
};

}  // namespace simulation
