// How a collective is timed and checked. It knows no library, so that scripts/bench times MPI with this same code.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <map>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace bench {

struct Ranks {
  int own;
  int count;
  std::function<void()> barrier;
  // Replaces each value by its largest among the ranks.
  std::function<void(std::span<double>)> maximize;
};

// Only `call` is timed. The others get the number of the round.
struct Trial {
  std::function<void(int)> prepare;
  std::function<void()> call;
  std::function<void(int)> check;
};

// Returns the calls' microseconds in ascending order, each on the rank where it took longest.
inline std::vector<double> time_calls(const Ranks& ranks, const Trial& trial, double seconds) {
  using Clock = std::chrono::steady_clock;
  const auto since = [](Clock::time_point then) {
    return std::chrono::duration<double, std::micro>(Clock::now() - then).count();
  };
  int round = 0;
  const auto once = [&] {
    trial.prepare(++round);
    ranks.barrier();
    const Clock::time_point began = Clock::now();
    trial.call();
    const double took = since(began);
    trial.check(round);
    return took;
  };

  constexpr int warm_up_calls = 3;
  for (int call = 0; call < warm_up_calls; ++call) once();
  const Clock::time_point began = Clock::now();
  for (int call = 0; call < warm_up_calls; ++call) once();
  double each = since(began) / warm_up_calls;
  ranks.maximize({&each, 1});

  std::vector<double> times(static_cast<std::size_t>(std::clamp(seconds * 1e6 / each, 7.0, 100'000.0)));
  std::ranges::generate(times, once);
  ranks.maximize(times);
  std::ranges::sort(times);
  return times;
}

inline constexpr const char* heading = "       bytes    median µs   fastest µs   99th % µs      GB/s    calls\n";

inline void print_line(std::size_t bytes, const std::vector<double>& times, bool moves_them = true) {
  const double median = times[times.size() / 2];
  std::printf("%12zu %12.3f %12.3f %11.3f %9.3f %8zu\n", bytes, median, times.front(), times[times.size() * 99 / 100],
              moves_them ? static_cast<double>(bytes) / median / 1000 : 0, times.size());
  std::fflush(stdout);
}

enum class Operation {
  AllReduce,
  Reduce,
  ReduceScatter,
  Broadcast,
  AllGather,
  Gather,
  Scatter,
  AllToAll,
  Barrier,
  PingPong
};
inline const std::map<std::string, Operation> operations = {{"all_reduce", Operation::AllReduce},
                                                            {"reduce", Operation::Reduce},
                                                            {"reduce_scatter", Operation::ReduceScatter},
                                                            {"broadcast", Operation::Broadcast},
                                                            {"all_gather", Operation::AllGather},
                                                            {"gather", Operation::Gather},
                                                            {"scatter", Operation::Scatter},
                                                            {"all_to_all", Operation::AllToAll},
                                                            {"barrier", Operation::Barrier},
                                                            {"ping_pong", Operation::PingPong}};

// The float32 data of one collective: what each rank gives, and what it must get. Rank 0 is the root. In a
// ping-pong it sends its input to the last rank, which sends it back.
class Pattern {
 public:
  // `bytes` is each rank's input, and is rounded up to what the operation can take.
  Pattern(Operation operation, const Ranks& ranks, std::size_t bytes)
      : operation_(operation), own_(ranks.own), count_(ranks.count) {
    const std::size_t unit = is_cut() || operation == Operation::AllToAll ? count_ : 1;
    inputs_ = operation == Operation::Barrier ? 0 : (bytes + unit * sizeof(float) - 1) / (unit * sizeof(float)) * unit;
  }

  std::size_t inputs() const { return inputs_; }
  std::size_t outputs() const {
    if (is_joined()) return inputs_ * count_;
    return is_cut() ? inputs_ / count_ : inputs_;
  }
  bool is_in_place() const {
    return operation_ == Operation::AllReduce || operation_ == Operation::Reduce || operation_ == Operation::Broadcast;
  }

  void fill(float* input, int round) const {
    for (std::size_t i = 0; i < inputs_; ++i) input[i] = static_cast<float>(mark_of(own_) + wave(i, round));
  }

  void check(const float* output, int round) const {
    if (own_ != 0 && (operation_ == Operation::Reduce || operation_ == Operation::Gather)) return;
    if (is_joined() || operation_ == Operation::AllToAll) {
      const std::size_t share = outputs() / count_;
      const std::size_t first = is_joined() ? 0 : own_ * share;
      for (int rank = 0; rank < count_; ++rank) expect(output + rank * share, share, first, round, mark_of(rank), 1);
    } else if (operation_ == Operation::PingPong) {
      if (own_ == 0 || own_ == count_ - 1) expect(output, inputs_, 0, round, mark_of(0), 1);
    } else if (operation_ == Operation::Broadcast || operation_ == Operation::Scatter) {
      expect(output, outputs(), is_cut() ? own_ * outputs() : 0, round, mark_of(0), 1);
    } else {
      int marks = 0;
      for (int rank = 0; rank < count_; ++rank) marks += mark_of(rank);
      expect(output, outputs(), is_cut() ? own_ * outputs() : 0, round, marks, count_);
    }
  }

 private:
  bool is_joined() const { return operation_ == Operation::AllGather || operation_ == Operation::Gather; }
  bool is_cut() const { return operation_ == Operation::ReduceScatter || operation_ == Operation::Scatter; }

  // Small whole numbers, whose sums are exact in any order for up to 40,000 ranks. The high bits of the position
  // count, so that a piece in the wrong place shows.
  static int mark_of(int rank) { return 1 + rank % 127; }
  static int wave(std::size_t position, int round) {
    const auto bits = static_cast<unsigned>(position);
    return static_cast<int>((bits + (bits >> 8) + (bits >> 16) + round) % 256);
  }

  void expect(const float* values, std::size_t count, std::size_t first, int round, int marks, int waves) const {
    const auto due = [&](std::size_t i) { return static_cast<float>(marks + waves * wave(first + i, round)); };
    unsigned any_wrong = 0;
    for (std::size_t i = 0; i < count; ++i) any_wrong |= values[i] != due(i) ? 1U : 0U;
    for (std::size_t i = 0; any_wrong != 0 && i < count; ++i) {
      if (values[i] == due(i)) continue;
      throw std::runtime_error("wrong result on rank " + std::to_string(own_) + ": element " + std::to_string(i) +
                               " of " + std::to_string(count) + " is " + std::to_string(values[i]) + ", not " +
                               std::to_string(due(i)));
    }
  }

  Operation operation_;
  int own_;
  int count_;
  std::size_t inputs_;
};

}  // namespace bench
