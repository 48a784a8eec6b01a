#include "apps/train/resume.hpp"

#include <idist/training/checkpoint.hpp>
#include <stdexcept>

namespace train {

bool continues_own_run(const Config& config) {
  nlohmann::json earlier;
  if (!idist::Checkpoint({.directory = config.output, .restore_rng = false}).track("config", earlier).resume())
    return false;

  const nlohmann::json identity = identity_of(config);
  for (const auto& [name, value] : identity.items()) {
    if (earlier[name] == value) continue;
    if (!config.resume_from.empty()) return false;
    throw std::runtime_error(config.output.string() + " holds a run with --" + name + " " + earlier[name].dump() +
                             ", not " + value.dump() +
                             "; choose another --output, or go on from it with --resume_from");
  }
  return config.resume_from.empty() || earlier["resume_from"] == config.resume_from.string();
}

}  // namespace train
