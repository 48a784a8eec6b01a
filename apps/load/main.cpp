#include <fmt/format.h>

#include <cstdio>
#include <string>
#include <vector>

#include "apps/load/loads.hpp"
#include "launcher/machine/this_machine.hpp"
#include "launcher/plan/plan.hpp"
#include "launcher/process/spawn.hpp"
#include "runtime/base/exit_codes.hpp"

namespace {

using namespace idistrun;

constexpr const char* usage = R"(give one of these

  idist-load store PORT CLIENTS
      Each client does at 127.0.0.1:PORT what a rank does in init_process_group. They stay until stdin ends.

  idist-load agents OPTIONS PROGRAM
      Joins the job of a running `idistrun OPTIONS PROGRAM` with agents that start no workers. Each line of stdin is a
      step, which ends when all of them run a generation together: `join N`, `leave N`, `fail`, or `outlive` for the loss
      of a node that is not one of them. `others N` says how many such nodes there are (default 1). At the end of stdin
      their workers succeed.

Both print a line for each step: its name and its seconds.)";

void run(const std::vector<std::string>& words) {
  if (words.size() == 3 && words[0] == "store") {
    return load::play_store_clients(cli::Setting{words[1], "PORT"}.integer(1, 65535),
                                    cli::Setting{words[2], "CLIENTS"}.integer(1, 1 << 20));
  }
  if (words.empty() || words[0] != "agents") throw cli::UsageError(usage);
  const auto plan = plan::plan_launch(cli::parse_command_line(words), machine::this_machine());
  const auto* spec = std::get_if<job::JobSpec>(&plan);
  if (!spec || spec->rendezvous.max_nodes == 1 || spec->rendezvous.registry) {
    throw cli::UsageError(
        "the job must have several nodes that meet at an endpoint; give --nnodes and --rdzv-endpoint");
  }
  load::play_agents(*spec);
}

}  // namespace

void idistrun::load::report(const std::string& step, Clock::time_point began) {
  fmt::print("{} {:.6f}\n", step, std::chrono::duration<double>(Clock::now() - began).count());
  std::fflush(stdout);
}

int main(int argc, char** argv) {
  try {
    process::raise_open_file_limit();
    run({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "idist-load: {}\n", error.what());
    return dynamic_cast<const cli::UsageError*>(&error) ? idist::exit_codes::usage : 1;
  }
}
