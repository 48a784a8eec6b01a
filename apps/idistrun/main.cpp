// The launcher's entry point: answers a question on the command line, or plans a job and runs it.
#include <fcntl.h>
#include <unistd.h>

#include <climits>
#include <cstdio>
#include <string>
#include <system_error>
#include <vector>

#include "launcher/agent/supervise.hpp"
#include "launcher/cli/help.hpp"
#include "launcher/cli/queries.hpp"
#include "launcher/control/commands.hpp"
#include "launcher/inspect/status_client.hpp"
#include "launcher/machine/this_machine.hpp"
#include "launcher/output/message.hpp"
#include "launcher/plan/plan.hpp"
#include "launcher/pmix/helper.hpp"
#include "launcher/process/descriptor.hpp"
#include "launcher/process/guardian.hpp"
#include "launcher/process/spawn.hpp"
#include "launcher/process/time_slice.hpp"
#include "launcher/remote/remote_launcher.hpp"
#include "launcher/report/report_files.hpp"
#include "runtime/base/exit_codes.hpp"
#include "runtime/base/variables.hpp"

namespace {

using namespace idistrun;

const std::string version = "idistrun " IDIST_VERSION;
const std::string controllers = R"(

Controllers that are served, if the installed Horovod was built for them:
    [X] Gloo (--gloo)
    [X] MPICH (--mpi)
    [X] Open MPI (--mpi)
)";

int print(const std::string& text) {
  if (std::fputs(text.c_str(), stdout) >= 0 && std::fflush(stdout) == 0) return 0;
  throw std::runtime_error("cannot write to stdout: " + std::generic_category().message(errno));
}

int print_dry_run(const job::JobSpec& spec, const std::string& description) {
  print(description);
  for (const std::string& notice : spec.notices) output::complain(notice);
  return 0;
}

// idistrun.launch() names its socket in a variable, which neither workers nor other nodes must see.
std::optional<int> take_caller() {
  const char* text = std::getenv(idist::variables::caller);
  const auto descriptor = cli::parse_integer(text ? text : "", STDERR_FILENO + 1, INT_MAX);
  unsetenv(idist::variables::caller);
  return descriptor && fcntl(*descriptor, F_SETFD, FD_CLOEXEC) == 0 ? descriptor : std::nullopt;
}

int launch(job::JobSpec& spec, std::optional<int> caller) {
  spec.caller = caller;
  if (!spec.dry_run) return agent::supervise(spec);
  print_dry_run(spec, plan::describe_job(spec));
  if (!spec.program.start_error) return 0;
  output::complain(spec.program.start_error->text);
  return spec.program.start_error->exit_code;
}

int launch(job::RemoteSpec& spec, std::optional<int> caller) {
  spec.first.caller = caller;
  if (!spec.first.dry_run) return agent::supervise(spec, version);
  return print_dry_run(spec.first, plan::describe_job(spec) + remote::describe_commands(spec));
}

int run(const std::vector<std::string>& words) {
  if (words.size() > 1 && words[1] == control::serve_flag)
    return agent::serve_request(words.back() == control::is_copy);
  if (words.size() > 1 && words[1] == pmix::helper_flag) pmix::run_helper(std::span(words).subspan(2));
  const cli::CommandLine line = cli::parse_command_line(words);
  if (line.settings.is_on("help")) return print(cli::help_text());
  if (line.settings.is_on("print-manual")) return print(cli::manual_page(version));
  if (line.settings.is_on("version")) return print(version + "\n");
  if (line.settings.is_on("check-build")) return print(version + controllers);
  if (line.settings.find("print-completion"))
    return print(cli::completion_script(line.settings.choice("print-completion")));
  if (const auto logs = cli::plan_report(line); !logs.empty()) return print(report::report_on(logs));
  if (const auto query = cli::plan_status(line)) {
    inspect::show_status(*query, print);
    return 0;
  }
  const std::optional<int> caller = take_caller();
  auto planned = plan::plan_launch(line, machine::this_machine());
  return std::visit([&](auto& spec) { return launch(spec, caller); }, planned);
}

}  // namespace

int main(int argc, char** argv) {
  process::defer_user_signals();
  process::TimeSlice::shorten();
  try {
    process::ensure_standard_descriptors();
    return run({argv, argv + argc});
  } catch (const cli::UsageError& error) {
    output::complain(error.what());
    return idist::exit_codes::usage;
  } catch (const std::exception& error) {
    output::complain(process::explain(error));
  }
  return idist::exit_codes::launcher_failure;
}
