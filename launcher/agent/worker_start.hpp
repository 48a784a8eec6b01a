// Starts one generation's workers: their pipes, files, variables and processes.
#pragma once

#include <memory>
#include <optional>
#include <system_error>
#include <vector>

#include "launcher/agent/fork_server.hpp"
#include "launcher/agent/log_folder.hpp"
#include "launcher/agent/python_hook.hpp"
#include "launcher/agent/relay.hpp"
#include "launcher/job/worker.hpp"
#include "launcher/process/fan_out.hpp"
#include "launcher/process/spawn.hpp"
#include "rendezvous/store/pmi_server.hpp"

namespace idistrun::agent {

// What stays the same from one generation to the next.
struct Site {
  boost::asio::any_io_executor executor;
  const job::JobSpec& spec;
  Outlets& outlets;
  Journal& journal;
  rlimit open_files;  // as we inherited it
  ForkServer& fork_server;
  PythonHook python_hook{spec};
};

struct StartedWorker {
  int rank = 0;
  pid_t pid = 0;
  std::shared_ptr<Relay> out;
  std::shared_ptr<Relay> err;
  std::string error_file;
  std::string log;
};

struct StartedWorkers {
  std::vector<StartedWorker> workers;
  std::unique_ptr<process::FanOut> shared_stdin;
  std::shared_ptr<store::PmiServer> pmi;
  std::optional<job::Obstacle> obstacle;  // that stopped the next worker, and so all after it
};

StartedWorkers start_workers(const Site& site, const job::Seat& seat, const std::optional<LogFolder::Attempt>& attempt);

}  // namespace idistrun::agent
