// Shorthands for planning on the imagined machine.
#pragma once

#include "launcher/plan/plan.hpp"
#include "tests/unit/imagined_machine.hpp"

using Words = std::vector<std::string>;

// `file` is the content of any file that the line names.
template <typename Spec = idistrun::job::JobSpec>
Spec planned(const std::string& line, const idistrun::cli::Environment& environment = {},
             const std::string& file = "") {
  using namespace idistrun::cli;
  using namespace idistrun::config;
  using namespace idistrun::job;
  using namespace idistrun::plan;
  Machine machine = imagined_machine(file);
  machine.environment.insert(environment.begin(), environment.end());
  return std::get<Spec>(plan_launch(parse_command_line(split("idistrun " + line, ' ')), machine));
}
