// Starts one generation's workers: their pipes, files, variables and processes.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "launcher/hook/python_hook.hpp"
#include "launcher/input/worker_input.hpp"
#include "launcher/job/worker.hpp"
#include "launcher/output/relay.hpp"
#include "launcher/preload/fork_server.hpp"
#include "launcher/process/spawner.hpp"
#include "launcher/workers/log_folder.hpp"
#include "launcher/workers/mpi_services.hpp"

namespace idistrun::workers {

// What stays the same from one generation to the next.
struct WorkerContext {
  boost::asio::any_io_executor executor;
  const job::JobSpec& spec;
  output::OutputSinks& sinks;
  events::Journal& journal;
  rlimit open_files;  // as we inherited it
  preload::ForkServer& fork_server;
  input::WorkerInput& input;
  hook::PythonHook python_hook{spec};
};

struct StartedWorker {
  int rank = 0;
  pid_t pid = 0;
  std::shared_ptr<output::Relay> out;
  std::shared_ptr<output::Relay> err;
  std::string error_file;
  std::string log;
};

class Starter;

// Makes folders and processes on the spawner's thread, a batch at a time, so that the event loop goes on meanwhile.
class Startup : public std::enable_shared_from_this<Startup> {
 public:
  // Either may be called from inside a call to it.
  struct Handlers {
    std::function<void(const StartedWorker&)> started;  // by local rank
    // Once, and last. An error has stopped the next worker, and so all after it.
    std::function<void(const std::optional<job::StartError>&)> ended;
  };

  Startup(const WorkerContext& context, process::Spawner& spawner, job::RankAssignment assignment, Handlers handlers);

  void begin(LogFolder& logs);
  // Tells of every worker that runs by now.
  void catch_up() { adopt(false); }
  // Ends now, with the workers that run.
  void cut_short();
  std::shared_ptr<MpiServices> mpi() const { return mpi_; }

 private:
  // Runs `work` on the spawner's thread, and then `next` on the loop, unless this has ended by then.
  void offload(std::function<void()> work, std::function<void()> next);
  // Ends if `step` throws for lack of a program or of resources.
  void attempt(const std::function<void()>& step);
  void start_batch();
  void adopt(bool is_last);
  void end(const std::optional<job::StartError>& start_error);

  const WorkerContext& context_;
  process::Spawner& spawner_;
  job::RankAssignment assignment_;
  Handlers handlers_;
  std::shared_ptr<Starter> starter_;
  std::shared_ptr<process::Batch> batch_;
  std::deque<StartedWorker> awaited_;  // of the batch, without their pids
  int prepared_ = 0;
  std::shared_ptr<MpiServices> mpi_;
  bool has_ended_ = false;
};

}  // namespace idistrun::workers
