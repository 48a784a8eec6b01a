// What one rank is doing at one moment, as its agent sees it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace idistrun::membership {

struct StackFrame {
  std::string function;
  std::string file;          // a source file, or for native code the program or library
  int line = 0;              // in `source` for native code; 0 if that is not known
  std::uint64_t offset = 0;  // in native code, as addr2line takes it
  std::string source;        // of native code that has debug information

  auto operator<=>(const StackFrame&) const = default;
};

// The call that a rank is blocked in.
struct Wait {
  std::string operation;    // empty if there is none
  std::string data;         // such as "float32[4096]"
  std::string group;        // empty for the whole job, or if `peers` says who takes part
  std::int64_t number = 0;  // among the group's collectives, from 1; 0 if it has none, or that is not known
  std::vector<int> peers;
  bool joining = false;  // it is initialising
  bool queued = false;   // the call was left to a GPU, and may be complete
  bool anyone = false;   // which ranks could end it is not known

  explicit operator bool() const { return !operation.empty(); }
  auto operator<=>(const Wait&) const = default;
};

struct GroupProgress {
  std::string name;  // "0" for the whole job. Groups that are made by one call can share a name, but no first rank.
  int first_rank = 0;
  int size = 0;
  std::int64_t entered = 0;
  std::vector<std::int64_t> arrivals;  // at its last collectives, up to `entered`, in microseconds since the epoch

  std::string id() const { return name + "@" + std::to_string(first_rank); }
};

// The process of a DataLoader whose batch a rank waits for.
struct Loader {
  int pid = 0;
  int descriptor = 0;  // to which it writes its stack
  std::vector<StackFrame> stack;
};

// What a worker says of itself.
struct SelfReport {
  bool joined = false;
  std::int64_t collectives = 0;  // that are done
  Wait wait;
  std::vector<GroupProgress> groups;
  std::vector<StackFrame> stack;       // innermost first
  std::vector<StackFrame> call_stack;  // where `wait` was called, if the rank has gone on from there
  std::int64_t repeats = 0;            // how many of its recent calls were like `wait`
  bool runs_ahead = false;             // a GPU is in `wait`, and the host may have other things to do
  Loader loader;
  std::string handling;  // the exception whose `except` or `finally` block it is in
};

// What a worker has told through heartbeat() and section().
struct Heartbeat {
  struct Number {
    std::string name;
    std::string value;  // as text, since JSON has no NaN

    bool operator==(const Number&) const = default;
  };

  struct Section {
    std::string name;
    double seconds = 0;
    double timeout = 0;  // 0 if the job's limits hold
  };

  std::optional<std::int64_t> step;
  std::optional<double> rate;  // steps in a second
  std::vector<Number> numbers;
  std::optional<double> silence;  // in seconds, if that counts as a hang
  std::vector<Section> sections;  // outermost first
};

enum class Condition { running, in_kernel, stopped, blocked_on_output, exited, unreachable };

struct RankState {
  int rank = 0;
  int node = 0;
  std::string host;
  int pid = 0;
  Condition condition = Condition::unreachable;
  bool inspected = false;  // it runs idist, or Python with our hook
  bool answered = false;   // so `said` is of this moment, and not what was last heard
  bool has_current_stack = false;
  SelfReport said;

  // In seconds.
  double idle = 0;       // since its last call or heartbeat
  double waited = 0;     // in said.wait
  double unblocked = 0;  // since it was last blocked on output

  // The shares of the last pulses that have found it in any call, and in a send or a receive.
  double waiting_share = 0;
  double message_share = 0;

  // With its descendants.
  double cpu_percent = 0;
  std::int64_t memory_bytes = 0;
  double resting = 0;  // seconds for which they have done next to nothing

  bool has_finished = false;  // with code 0
  // The traceback that it has printed last, if its script has ended and only threads keep it alive.
  std::vector<std::string> parting_words;
  Heartbeat heartbeat;
  std::optional<double> since_debugger;  // in seconds; 0 while it is in one
};

}  // namespace idistrun::membership
