#include "launcher/policy/command_runner.hpp"

#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <boost/asio/post.hpp>
#include <cerrno>
#include <csignal>
#include <utility>

#include "launcher/diagnosis/quantities.hpp"
#include "launcher/output/message.hpp"
#include "launcher/process/spawn.hpp"
#include "runtime/base/signal_names.hpp"

namespace idistrun::policy {
namespace {

constexpr std::size_t quoted_limit = 500;

// Unlike a pipe, it never waits for the command to read.
process::Descriptor file_with(const std::string& text) {
  process::Descriptor file(memfd_create("idistrun-report", MFD_CLOEXEC), "memfd_create");
  if (pwrite(file.get(), text.data(), text.size(), 0) < 0) throw std::system_error(errno, std::generic_category());
  return file;
}

}  // namespace

CommandRunner::CommandRunner(CommandContext context)
    : context_(std::move(context)), alarm_(context_.executor, [this] {
        end(fmt::format("did not end within {} ({}-timeout)",
                        diagnosis::time_text(std::chrono::duration<double>(command_.timeout).count()),
                        command_.option));
      }) {}

void CommandRunner::run_beside(workers::WorkerGroup& workers) {
  workers.tolerate({.owns = [this](const process::Vitals& child) { return sessions_.contains(child.session); },
                    .reaped =
                        [this](const process::Exit& exit) {
                          // Not while the group reaps: it would take workers that `done` launches for ones that have
                          // all ended.
                          if (sessions_.contains(exit.pid))
                            boost::asio::post(context_.executor, [this, exit] { note(exit); });
                        }});
}

void CommandRunner::start(const job::UserCommand& command, const Run& run, Done done) {
  cancel();
  command_ = command;
  try {
    pid_ = spawn(run);
  } catch (const std::exception& error) {
    return done(fmt::format("{} could not start: {}", command.option, process::explain(error)));
  }
  sessions_.insert(pid_);
  done_ = std::move(done);
  alarm_.set(std::chrono::steady_clock::now() + command.timeout);
  output_->start();
}

pid_t CommandRunner::spawn(const Run& run) {
  const process::Descriptor input = file_with(run.input);
  process::Pipe output = process::open_pipe();
  output_ =
      std::make_shared<output::Relay>(context_.executor, context_.sinks, std::move(output.read_end),
                                      output::Relay::Plan{.console = run.is_shown ? &context_.sinks.err() : nullptr});
  process::Command command{.executable = "/bin/sh",
                           .arguments = {"sh", "-c", command_.line},
                           .input = input.get(),
                           .output = output.write_end.get(),
                           .error = output.write_end.get(),
                           .open_files = context_.open_files};
  cli::Environment variables = run.variables;
  variables["TORCHELASTIC_RUN_ID"] = context_.spec.rendezvous.run_id;
  variables["LOCAL_WORLD_SIZE"] = std::to_string(context_.spec.workers);
  variables.insert(context_.spec.environment.begin(), context_.spec.environment.end());
  for (const auto& [name, value] : variables) command.environment.push_back(fmt::format("{}={}", name, value));
  return process::spawn(command);
}

void CommandRunner::cancel() {
  if (pid_ == 0) return;
  kill(-std::exchange(pid_, 0), SIGKILL);
  alarm_.set(std::nullopt);
  output_->finish();
}

void CommandRunner::note(const process::Exit& exit) {
  sessions_.erase(exit.pid);
  if (exit.pid != pid_) return;
  if (exit.signal != 0) return end("was killed by " + idist::signal_name(exit.signal));
  end(exit.code == 0 ? "" : fmt::format("exited with code {}", exit.code));
}

void CommandRunner::end(const std::string& what) {
  cancel();
  std::string fault = what.empty() ? "" : command_.option + " " + what;
  const std::vector<std::string> lines = cli::split(cli::trimmed(output_->tail()), '\n');
  if (!fault.empty() && !lines.empty()) fault += ": " + output::one_line(lines.back().substr(0, quoted_limit));
  std::exchange(done_, nullptr)(fault);
}

}  // namespace idistrun::policy
