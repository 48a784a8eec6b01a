// One child of a remote launcher, with the launchers behind it: an ssh, an srun, or a launcher on this machine.
#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "launcher/control/commands.hpp"
#include "launcher/control/frames.hpp"
#include "launcher/control/reports.hpp"
#include "launcher/output/relay.hpp"
#include "launcher/process/spawn.hpp"

namespace idistrun::remote {

// Must live as long as the event loop runs. Until its request is sent, it keeps what it reads off the console.
class RemoteProcess {
 public:
  struct Context {
    boost::asio::any_io_executor executor;
    output::OutputSinks& sinks;
    const control::Binary& binary;
    std::string mark;
    bool prompts = false;
    bool is_srun = false;
    std::function<void(int process, const control::RemoteFacts& facts)> ready;
    std::function<void(int process, const control::NodeReport& report)> report;
  };

  // Fills in the command's descriptors. Throws std::system_error.
  RemoteProcess(const Context& context, int number, process::Command command);

  pid_t pid() const { return pid_; }
  bool is_logged_in() const { return ready_ || has_request_; }
  std::string early_errors() const { return early_errors_.text(); }
  bool has_request() const { return has_request_; }

  void send_bytes(std::string bytes);
  void send(const control::Frame& frame);
  void send_request(const job::LaunchRequest& request);

  // The launchers at the other end then kill their workers, and exit.
  void hang_up();

  // For when the process has ended.
  void finish();

 private:
  std::string filter_output(std::string_view bytes);
  std::string filter_errors(std::string_view bytes);
  std::string take_reports(control::ReportFilter& filter, std::string_view bytes);
  void write();

  const Context& context_;
  int number_;
  boost::asio::posix::stream_descriptor input_;
  std::deque<std::string> outbox_;  // the first is being written
  std::shared_ptr<output::Relay> out_, err_;
  pid_t pid_ = 0;
  bool ready_ = false;
  bool has_request_ = false;
  bool sent_binary_ = false;
  std::string early_line_;
  output::Tail early_errors_;
  control::ReportFilter out_filter_, err_filter_;
};

}  // namespace idistrun::remote
