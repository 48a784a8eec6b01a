// The Python that imports --preload's modules once for this node, and forks every generation's workers.
//
//   absent -> importing -> ready <-> forking
//               ^   v
//             replacing
//
// An import cannot be undone. So after one that rules out forking, a new server starts without it, and a line says why.
// Whatever else goes wrong, it is absent from then on, one line says why, and workers are started as usual.
// What it forks is orphaned at once and so becomes our child, but stays in its session until it is made a worker.
// In a job that can restart, the next generation's processes are forked ahead, and stand by.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "launcher/events/journal.hpp"
#include "launcher/hook/python_hook.hpp"
#include "launcher/output/relay.hpp"
#include "launcher/process/descendants.hpp"
#include "launcher/process/spawn.hpp"
#include "runtime/base/unix_socket.hpp"

namespace idistrun::preload {

class ForkServer {
 public:
  ForkServer(const boost::asio::any_io_executor& executor, const job::JobSpec& spec, output::OutputSinks& sinks,
             events::Journal& journal);

  // Calls `join` when this node may join its job. For an elastic one that is after the imports, since the job would
  // stop its workers and wait for them.
  void start(const rlimit& open_files, std::function<void()> join);
  // Calls it now, if it is still due.
  void join_now();

  // Calls `launch` once a generation's workers can be had without waiting, which may be at once.
  void prepare(std::function<void()> launch);
  // Calls it now, if it is still due, so that there are workers to stop. Returns whether it was.
  bool stop_waiting();

  // Nothing if the worker has to be started as usual.
  std::optional<pid_t> fork_worker(const process::Command& command);

  // For each child that has been reaped.
  void note(const process::Exit& exit);

  bool is_running() const { return state_ != State::absent; }
  // Chooses the server, and the processes that it has forked and that are no workers yet.
  process::Spare own() const;

  // Returns when they are all gone.
  void close();

 private:
  enum class State { absent, importing, replacing, ready, forking };
  // It waits to be told which worker it is, and exits if `socket` closes.
  struct IdleFork {
    pid_t pid = 0;
    process::Descriptor socket;
  };
  struct Capture {
    std::shared_ptr<output::Relay> relay;
    std::string text;
  };

  void spawn();
  process::Descriptor capture(job::Stream stream);
  void listen();
  void read_messages();
  void handle(idist::unix_socket::Received message);
  void on_importing(const std::string& module);
  std::string during_import() const;
  void mention_imports_later();
  void on_alarm();
  void request_forks();
  std::optional<std::string> make_worker(const IdleFork& idle, process::Command command) const;
  void advance();
  // Leaves out the module that is being imported, or gives up if there is none.
  void refuse(const std::string& reason);
  void give_up(const std::string& reason);
  void end_server();

  const job::JobSpec& spec_;
  output::OutputSinks& sinks_;
  events::Journal& journal_;
  boost::asio::posix::stream_descriptor socket_;
  net::Alarm alarm_;
  net::Alarm join_alarm_;
  rlimit open_files_{};

  State state_ = State::absent;
  pid_t pid_ = 0;
  std::optional<hook::PythonHook> archive_;
  std::set<std::string> varying_;
  std::array<Capture, 2> printed_;  // by the imports, for each worker to print again
  std::deque<IdleFork> idle_forks_;
  std::function<void()> launch_;
  std::function<void()> join_;
  std::string module_;  // that the server is importing
  std::vector<std::string> left_out_;
  std::string last_cause_;              // of leaving one out
  std::vector<std::string> omissions_;  // a line for each, until the user has been told
  std::string refusal_;                 // why it is absent, until the user has been told
};

}  // namespace idistrun::preload
