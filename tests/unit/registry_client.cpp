// Lets tests/e2e/cluster/test_registry_entry.py use the registry that a command line names.
// Usage: registry_client LIFETIME_MS TIMEOUT_MS OPTION... PROGRAM
// Each line of input is empty to read, or "VERSION TEXT" to propose. Each gets its outcome as a line of JSON.
#include <boost/asio/io_context.hpp>
#include <iostream>
#include <nlohmann/json.hpp>

#include "launcher/agent/rendezvous_settings.hpp"
#include "launcher/machine/this_machine.hpp"
#include "launcher/plan/plan.hpp"

int main(int count, char** words) {
  using namespace idistrun;
  const registry::RegistryTiming timing{std::chrono::milliseconds(std::stoi(words[1])),
                                        std::chrono::milliseconds(std::stoi(words[2]))};
  const auto spec = plan::plan_launch(cli::parse_command_line({words + 2, words + count}), machine::this_machine());
  boost::asio::io_context loop;
  const auto registry = agent::open_registry(loop.get_executor(), std::get<job::JobSpec>(spec), timing);
  for (std::string line; std::getline(std::cin, line); loop.restart()) {
    std::optional<registry::RegistryEntry> proposal;
    if (!line.empty()) proposal = {std::stoll(line), line.substr(line.find(' ') + 1)};
    registry->exchange(proposal, [](const registry::ExchangeResult& outcome) {
      std::cout << nlohmann::json{{"version", outcome.entry.version}, {"text", outcome.entry.text},
                                  {"replaced", outcome.replaced},     {"own_address", outcome.own_address},
                                  {"error", outcome.error},           {"is_hopeless", outcome.is_hopeless}}
                << '\n'
                << std::flush;
    });
    loop.run();
  }
}
