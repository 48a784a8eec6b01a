#include <cstdio>
#include <string>
#include <system_error>
#include <vector>

#include "launcher/agent/supervise.hpp"
#include "launcher/agent/this_machine.hpp"
#include "launcher/job/completion.hpp"
#include "launcher/job/dry_run.hpp"
#include "launcher/job/plan.hpp"
#include "launcher/process/descriptor.hpp"
#include "launcher/process/spawn.hpp"
#include "runtime/contract/exit_codes.hpp"

namespace {

using namespace idistrun;

int print(const std::string& text) {
  if (std::fputs(text.c_str(), stdout) >= 0 && std::fflush(stdout) == 0) return 0;
  throw std::runtime_error("cannot write to stdout: " + std::generic_category().message(errno));
}

int run(const std::vector<std::string>& words) {
  const job::CommandLine line = job::parse_command_line(words);
  if (line.settings.is_on("help")) return print(job::help_text());
  if (line.settings.is_on("version")) return print("idistrun " IDIST_VERSION "\n");
  if (const auto shell = line.settings.find("print-completion")) return print(job::completion_script(*shell));

  const job::JobSpec spec = job::plan_job(line, agent::this_machine());
  if (!spec.dry_run) return agent::supervise(spec);
  print(job::describe_job(spec));
  for (const std::string& notice : spec.notices) agent::complain(notice);
  if (!spec.program.obstacle) return 0;
  agent::complain(spec.program.obstacle->text);
  return spec.program.obstacle->exit_code;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    process::ensure_standard_descriptors();
    return run({argv, argv + argc});
  } catch (const job::UsageError& error) {
    agent::complain(error.what());
    return idist::exit_codes::usage;
  } catch (const std::system_error& error) {
    agent::complain(process::explain_shortage(error.code()));
  } catch (const std::exception& error) {
    agent::complain(error.what());
  }
  return idist::exit_codes::launcher_failure;
}
