// The children of a remote launcher, by the numbers that its Fleet gives them. srun is number 0.
#pragma once

#include <sys/resource.h>
#include <unistd.h>

#include <functional>
#include <map>
#include <memory>

#include "launcher/control/commands.hpp"
#include "launcher/control/frames.hpp"
#include "launcher/control/reports.hpp"
#include "launcher/output/sinks.hpp"
#include "launcher/process/descendants.hpp"
#include "launcher/process/descriptor.hpp"

namespace idistrun::remote {

// An ssh, an srun, or a launcher on this machine.
struct RemoteProcess;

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
  // Drops the frame if many wait already, as behind a link that is down.
  void offer(int process, const control::Frame& frame);
  void broadcast(const control::Frame& frame);
  void beat();
  void resize_terminals();

  void drop(int process);
  void kill_all();
  // Kills the logins, and lets the others end by themselves.
  void hang_up();

  void take(const process::Exit& exit);
  bool is_empty() const { return alive_.empty(); }

 private:
  void kill(int process);
  std::string window() const;
  void spawn(int process, std::vector<std::string> words, const std::string& executable,
             const cli::Environment& environment);
  std::string filter_output(int process, std::string_view bytes);
  std::string filter_errors(int process, std::string_view bytes);
  std::string take_reports(int process, control::ReportFilter& filter, std::string_view bytes);

  boost::asio::any_io_executor executor_;
  output::OutputSinks& sinks_;
  const job::RemoteSpec& spec_;
  rlimit open_files_;
  Handlers handlers_;
  control::Binary binary_;
  std::string script_ = control::bootstrap_script(binary_);
  std::string mark_ = control::make_mark(spec_.id);
  bool is_interactive_ = process::is_interactive(STDIN_FILENO);
  std::map<int, std::shared_ptr<RemoteProcess>> alive_;
  std::map<pid_t, int> unreaped_;
};

std::string own_path();

}  // namespace idistrun::remote
