// Each line of the input is one word of the command line, or a PET_ variable. After a line of "===" comes the content
// of any file that an option names. All that may come of it is a plan or a UsageError.
#include "launcher/plan/plan.hpp"
#include "tests/fuzz/input.hpp"
#include "tests/unit/imagined_machine.hpp"

using namespace idistrun::cli;
using namespace idistrun::config;
using namespace idistrun::job;
using namespace idistrun::plan;

void try_input(std::string_view input) {
  const std::string_view divider = "\n===\n";
  const auto end = std::min(input.find(divider), input.size());
  Machine machine = imagined_machine(std::string(input.substr(std::min(end + divider.size(), input.size()))));
  std::vector<std::string> words{"idistrun"};
  for (const std::string& word : split(input.substr(0, end), '\n')) {
    if (const auto equals = word.find('='); word.starts_with("PET_") && equals != std::string::npos) {
      machine.environment[word.substr(0, equals)] = word.substr(equals + 1);
    } else {
      words.push_back(word);
    }
  }
  try {
    const auto plan = plan_launch(parse_command_line(words), machine);
    const auto* remote = std::get_if<RemoteSpec>(&plan);
    const JobSpec& spec = remote ? remote->first : std::get<JobSpec>(plan);
    for (std::size_t i = 0; remote && i < remote->nodes.size(); ++i) require(is_host(remote->nodes[i].host.name));
    require(spec.workers >= 1 && spec.workers <= workers_per_node_limit);
    if (spec.workers <= 16) require(!describe_job(spec).empty());
    if (remote && remote->node_count <= 4 && spec.workers <= 16) require(!describe_job(*remote).empty());
  } catch (const UsageError&) {
    return;
  }
}
