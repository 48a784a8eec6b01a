// What a fork server is started with, before any generation has been settled.
#pragma once

#include <set>
#include <string>

#include "launcher/job/spec.hpp"

namespace idistrun::job {

struct SharedVariables {
  cli::Environment common;        // what every worker of every generation gets, on top of spec.environment
  std::set<std::string> varying;  // the names of the rest
};

SharedVariables shared_variables(const JobSpec& spec);

bool arguments_vary(const JobSpec& spec);

// The one line for a node that does without its fork server.
std::string preload_refusal(const std::string& reason);

}  // namespace idistrun::job
