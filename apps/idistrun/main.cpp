#include <cstdio>
#include <string>
#include <system_error>
#include <vector>

#include "launcher/agent/front.hpp"
#include "launcher/agent/report_files.hpp"
#include "launcher/agent/status_client.hpp"
#include "launcher/agent/supervise.hpp"
#include "launcher/agent/take_order.hpp"
#include "launcher/agent/this_machine.hpp"
#include "launcher/job/completion.hpp"
#include "launcher/job/dry_run.hpp"
#include "launcher/job/help.hpp"
#include "launcher/job/plan.hpp"
#include "launcher/job/report_query.hpp"
#include "launcher/placement/carriers.hpp"
#include "launcher/process/descriptor.hpp"
#include "launcher/process/guardian.hpp"
#include "runtime/contract/exit_codes.hpp"

namespace {

using namespace idistrun;

const std::string version = "idistrun " IDIST_VERSION;
const std::string controllers = R"(

Controllers that are served, if the installed Horovod was built for them:
    [X] Gloo (--gloo)
    [X] MPICH (--mpi)
    [ ] Open MPI
)";

int print(const std::string& text) {
  if (std::fputs(text.c_str(), stdout) >= 0 && std::fflush(stdout) == 0) return 0;
  throw std::runtime_error("cannot write to stdout: " + std::generic_category().message(errno));
}

int rehearse(const job::JobSpec& spec, const std::string& description) {
  print(description);
  for (const std::string& notice : spec.notices) agent::complain(notice);
  return 0;
}

int launch(const job::JobSpec& spec) {
  if (!spec.dry_run) return agent::supervise(spec);
  rehearse(spec, job::describe_job(spec));
  if (!spec.program.obstacle) return 0;
  agent::complain(spec.program.obstacle->text);
  return spec.program.obstacle->exit_code;
}

int launch(const job::FrontSpec& spec) {
  if (!spec.first.dry_run) return agent::supervise(spec, version);
  return rehearse(spec.first, job::describe_job(spec) + agent::describe_carriers(spec));
}

int run(const std::vector<std::string>& words) {
  if (words.size() > 1 && words[1] == placement::from_front)
    return agent::take_order(words.back() == placement::is_copy);
  const job::CommandLine line = job::parse_command_line(words);
  if (line.settings.is_on("help")) return print(job::help_text());
  if (line.settings.is_on("print-manual")) return print(job::manual_page(version));
  if (line.settings.is_on("version")) return print(version + "\n");
  if (line.settings.is_on("check-build")) return print(version + controllers);
  if (const auto shell = line.settings.find("print-completion")) return print(job::completion_script(*shell));
  if (const auto logs = job::plan_report(line); !logs.empty()) return print(agent::report_on(logs));
  if (const auto query = job::plan_status(line)) {
    agent::show_status(*query, print);
    return 0;
  }
  return std::visit([](const auto& spec) { return launch(spec); }, job::plan_launch(line, agent::this_machine()));
}

}  // namespace

int main(int argc, char** argv) {
  process::defer_user_signals();
  try {
    process::ensure_standard_descriptors();
    return run({argv, argv + argc});
  } catch (const job::UsageError& error) {
    agent::complain(error.what());
    return idist::exit_codes::usage;
  } catch (const std::exception& error) {
    agent::complain(agent::explain(error));
  }
  return idist::exit_codes::launcher_failure;
}
