// Runs --host-discovery-script, a second after each time that it has ended.
#pragma once

#include <chrono>
#include <functional>

#include "launcher/job/remote_spec.hpp"
#include "launcher/output/relay.hpp"
#include "launcher/process/descendants.hpp"
#include "launcher/process/spawn.hpp"
#include "rendezvous/net/alarm.hpp"
#include "runtime/base/exit_codes.hpp"

namespace idistrun::remote {

// Must live as long as the event loop runs.
class HostDiscovery {
 public:
  struct Handlers {
    std::function<void(std::vector<job::RemoteSpec::Node> hosts)> listed;
    // Not for a failure that only repeats the last one.
    std::function<void(const std::string& reason, bool is_first_run, int exit_code)> failed;
  };

  HostDiscovery(const boost::asio::any_io_executor& executor, output::OutputSinks& sinks, const job::RemoteSpec& spec,
                rlimit open_files, Handlers handlers);

  // Whether the process was the script.
  bool take(const process::Exit& exit);
  void stop();

 private:
  void run();
  void on_alarm();
  void fail(const std::string& what, int exit_code = idist::exit_codes::launcher_failure);

  boost::asio::any_io_executor executor_;
  output::OutputSinks& sinks_;
  const job::RemoteSpec& spec_;
  rlimit open_files_;
  Handlers handlers_;
  net::Alarm alarm_;
  std::chrono::steady_clock::time_point due_ = std::chrono::steady_clock::now();
  pid_t pid_ = 0;
  std::shared_ptr<output::Relay> out_, err_;
  std::string output_;
  std::string kill_reason_;
  std::string last_failure_;
  bool has_run_ = false;
  bool is_stopped_ = false;
};

}  // namespace idistrun::remote
