// What can happen to a launcher, as types. This is also the schema of the event log: an event's `name` and the members
// in its BOOST_DESCRIBE_STRUCT are the log's keys, for the writer and the reader alike, so they must never be renamed.
#pragma once

#include <boost/describe/class.hpp>
#include <boost/describe/enum.hpp>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>

namespace idistrun::events {

// What a text says, for programs: why a generation or the job ended, or what a warning is about.
struct LoggedCause {
  enum class Kind { worker_failed, hang, node_lost, node_left, node_joined, stopped, straggler, other };
  BOOST_DESCRIBE_NESTED_ENUM(Kind, worker_failed, hang, node_lost, node_left, node_joined, stopped, straggler, other)

  Kind kind = Kind::other;
  std::string node;
  std::optional<int> rank;
  double stall_seconds = 0;  // how long a hang or a silence had lasted

  bool is_fault() const { return kind <= Kind::node_lost; }
};
BOOST_DESCRIBE_STRUCT(LoggedCause, (), (kind, node, rank, stall_seconds))

struct Launched {
  static constexpr const char* name = "launch";
  std::string program;
  int workers = 0, min_nodes = 0, max_nodes = 0;
};
BOOST_DESCRIBE_STRUCT(Launched, (), (program, workers, min_nodes, max_nodes))

struct NodeJoined {
  static constexpr const char* name = "join";
  std::string node;
  int workers = 0;
};
BOOST_DESCRIBE_STRUCT(NodeJoined, (), (node, workers))

struct GenerationLayout {
  int generation = 0, restarts = 0, nodes = 0, world_size = 0;
  int node_rank = 0, first_rank = 0, workers = 0;  // this node's
};

struct GenerationStarted : GenerationLayout {
  static constexpr const char* name = "generation";
  std::string coordinator;
  std::string reason;  // why the generation before it ended
  LoggedCause cause;
};
BOOST_DESCRIBE_STRUCT(GenerationStarted, (),
                      (generation, restarts, nodes, world_size, node_rank, first_rank, workers, coordinator, reason,
                       cause))

struct WorkerStarted {
  static constexpr const char* name = "start";
  int generation = 0, rank = 0, pid = 0;
};
BOOST_DESCRIBE_STRUCT(WorkerStarted, (), (generation, rank, pid))

struct WorkerExited {
  static constexpr const char* name = "exit";
  int generation = 0, rank = 0, pid = 0;
  std::optional<int> code;  // one of these two
  std::optional<std::string> signal;
  double cpu_seconds = 0;
  std::int64_t peak_memory_bytes = 0;
  std::string how;  // such as "exited with code 0"
};
BOOST_DESCRIBE_STRUCT(WorkerExited, (), (generation, rank, pid, code, signal, cpu_seconds, peak_memory_bytes))

// What a rank has told through heartbeat().
struct Progressed {
  static constexpr const char* name = "progress";
  int generation = 0, rank = 0;
  std::optional<std::int64_t> step;
  std::optional<double> steps_per_second;
  std::map<std::string, double> numbers;   // null in the log, and NaN when it is read, if they are not finite
  std::optional<std::int64_t> first_step;  // of this generation, unless the steps have started over since
  double stepping_seconds = 0;             // from that step to `step`
};
BOOST_DESCRIBE_STRUCT(Progressed, (), (generation, rank, step, steps_per_second, numbers, first_step, stepping_seconds))

struct SignalReceived {
  static constexpr const char* name = "signal";
  std::string signal;
};
BOOST_DESCRIBE_STRUCT(SignalReceived, (), (signal))

struct Warned {
  static constexpr const char* name = "warning";
  std::string text;
  LoggedCause cause;
  bool announces_generation = false;  // whose own event follows
  bool is_of_job = false;             // every node has it
};
BOOST_DESCRIBE_STRUCT(Warned, (), (text, cause, announces_generation))

struct Finished {
  static constexpr const char* name = "verdict";
  int code = 0;
  std::string text;                 // empty if the job has succeeded
  std::optional<std::string> node;  // that is blamed
  std::optional<int> rank;
  LoggedCause cause;
  bool left_job = false;   // at its own wish
  bool node_only = false;  // for whatever reason, the job may go on without this node
};
BOOST_DESCRIBE_STRUCT(Finished, (), (code, text, node, rank, cause, left_job))

// Follows Finished. If that was a success, its code and text are replaced by these.
struct OutputLost {
  static constexpr const char* name = "lost_output";
  int code = 0;
  std::string text;
  std::string error;
  bool follows_success = true;

  static std::string verdict(const std::string& error) {
    return "root cause: " + error + "; the workers succeeded, but some of their output is lost";
  }
};
BOOST_DESCRIBE_STRUCT(OutputLost, (), (code, text))

using JobEvent = std::variant<Launched, NodeJoined, GenerationStarted, WorkerStarted, WorkerExited, Progressed,
                              SignalReceived, Warned, Finished, OutputLost>;

}  // namespace idistrun::events
