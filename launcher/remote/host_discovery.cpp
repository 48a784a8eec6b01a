#include "launcher/remote/host_discovery.hpp"

#include <fmt/format.h>

#include <csignal>
#include <utility>

#include "launcher/config/text_file.hpp"
#include "runtime/base/signal_names.hpp"

namespace idistrun::remote {

constexpr std::chrono::seconds discovery_interval{1};

HostDiscovery::HostDiscovery(const boost::asio::any_io_executor& executor, output::OutputSinks& sinks,
                             const job::RemoteSpec& spec, rlimit open_files, Handlers handlers)
    : executor_(executor),
      sinks_(sinks),
      spec_(spec),
      open_files_(open_files),
      handlers_(std::move(handlers)),
      alarm_(executor, [this] { on_alarm(); }) {
  alarm_.set(due_);
}

void HostDiscovery::on_alarm() {
  if (is_stopped_ || std::chrono::steady_clock::now() < due_) return;
  if (pid_ != 0) {
    kill_reason_ = "did not end in time; --start-timeout gives it longer";
    kill(-pid_, SIGKILL);
    return;
  }
  try {
    run();
  } catch (const std::system_error& error) {
    fail("could not start: " + process::explain_shortage(error.code()));
  }
  alarm_.set(due_ = std::chrono::steady_clock::now() + (pid_ != 0 ? spec_.login_timeout : discovery_interval));
}

void HostDiscovery::run() {
  const process::Descriptor nothing = process::open_null();
  process::Pipe out = process::open_pipe(), err = process::open_pipe();
  process::Command command{.executable = "/bin/sh",
                           .arguments = {"sh", "-c", spec_.discovery->command},
                           .input = nothing.get(),
                           .output = out.write_end.get(),
                           .error = err.write_end.get(),
                           .open_files = open_files_};
  for (const auto& [name, value] : spec_.environment) command.environment.push_back(fmt::format("{}={}", name, value));
  pid_ = process::spawn(command);
  output_.clear();
  kill_reason_.clear();
  const auto collect = [this](std::string_view bytes) {
    if (output_.size() + bytes.size() <= config::text_file_limit) {
      output_ += bytes;
    } else if (kill_reason_.empty()) {
      kill_reason_ = fmt::format("printed more than the limit of {} MiB", config::text_file_limit >> 20);
      if (pid_ != 0) kill(-pid_, SIGKILL);
    }
    return std::string();
  };
  out_ = std::make_shared<output::Relay>(executor_, sinks_, std::move(out.read_end),
                                         output::Relay::Plan{.intercept = collect});
  err_ = std::make_shared<output::Relay>(executor_, sinks_, std::move(err.read_end), output::Relay::Plan{});
  out_->start();
  err_->start();
}

bool HostDiscovery::take(const process::Exit& exit) {
  if (exit.pid != pid_) return false;
  pid_ = 0;
  for (const auto& relay : {out_, err_}) relay->finish();
  if (is_stopped_) return true;
  alarm_.set(due_ = std::chrono::steady_clock::now() + discovery_interval);
  if (!kill_reason_.empty()) {
    fail(kill_reason_);
  } else if (exit.signal != 0 || exit.code != 0) {
    const std::vector<std::string> lines = cli::split(cli::trimmed(err_->tail()), '\n');
    fail((exit.signal != 0 ? "was killed by " + idist::signal_name(exit.signal)
                           : fmt::format("exited with code {}", exit.code)) +
         (lines.empty() ? "" : ": " + lines.back()));
  } else {
    try {
      handlers_.listed(spec_.discovery->read(output_));
      has_run_ = true;
      last_failure_.clear();
    } catch (const config::LimitError& error) {
      fail(fmt::format("printed a list that is refused: {}", error.what()), idist::exit_codes::usage);
    } catch (const cli::UsageError& error) {
      fail(fmt::format("printed no list of hosts: {}", error.what()));
    }
  }
  return true;
}

void HostDiscovery::fail(const std::string& what, int exit_code) {
  if (std::exchange(last_failure_, what) == what) return;
  handlers_.failed("--host-discovery-script " + what, !std::exchange(has_run_, true), exit_code);
}

void HostDiscovery::stop() {
  is_stopped_ = true;
  alarm_.set(std::nullopt);
  if (pid_ != 0) kill(-pid_, SIGKILL);
}

}  // namespace idistrun::remote
