// The children of a remote launcher, by the numbers that its Fleet gives them. srun is number 0.
#pragma once

#include <map>

#include "launcher/process/descendants.hpp"
#include "launcher/remote/remote_process.hpp"

namespace idistrun::remote {

// Must live as long as the event loop runs.
class ProcessPool {
 public:
  struct Handlers {
    std::function<void(int process, const control::RemoteFacts& facts)> ready;
    std::function<void(int process, const control::NodeReport& report)> report;
    // After all its reports. `errors` is what it wrote before it had a request.
    std::function<void(int process, int code, const std::string& errors)> ended;
  };

  ProcessPool(const boost::asio::any_io_executor& executor, output::OutputSinks& sinks, const job::RemoteSpec& spec,
              const std::string& version, rlimit open_files, Handlers handlers);

  // Both throw std::system_error.
  void start_srun();
  void connect(int process, const job::RemoteSpec::Node& node);

  void send_request(int process, job::LaunchRequest request);
  void send(int process, const control::Frame& frame);
  void broadcast(const control::Frame& frame);
  void beat();

  void drop(int process);
  void kill_all();
  // Kills the logins, and lets the others end by themselves.
  void hang_up();

  void take(const process::Exit& exit);
  bool is_empty() const { return alive_.empty(); }

 private:
  void kill(int process);
  void spawn(int process, std::vector<std::string> words, const std::string& executable,
             const cli::Environment& environment);

  const job::RemoteSpec& spec_;
  rlimit open_files_;
  Handlers handlers_;
  control::Binary binary_;
  std::string script_;
  RemoteProcess::Context context_;
  std::map<int, std::unique_ptr<RemoteProcess>> alive_;
  std::map<pid_t, int> unreaped_;
  // Their last handlers may still be queued, so each lives until the second beat after its end.
  std::vector<std::unique_ptr<RemoteProcess>> just_ended_, long_ended_;
};

std::string own_path();

}  // namespace idistrun::remote
