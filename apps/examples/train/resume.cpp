#include "apps/examples/train/resume.hpp"

#include <idist/training/checkpoint.hpp>
#include <stdexcept>

namespace train {
namespace {

namespace fs = std::filesystem;

// By the names alone, so that ranks which cannot see the folder decide alike.
bool is_same(const fs::path& left, const fs::path& right) {
  const auto normal = [](const fs::path& path) { return (fs::absolute(path) / "").lexically_normal(); };
  return !left.empty() && !right.empty() && normal(left) == normal(right);
}

}  // namespace

bool continues_own_run(const Config& config) {
  nlohmann::json earlier;
  if (!idist::Checkpoint({.directory = config.output, .restore_rng = false}).track("config", earlier).resume()) {
    return false;
  }

  const fs::path& source = config.resume_from;
  const bool winds_back = !source.empty() && (is_same(source, config.output) || is_same(source / "..", config.output));
  const nlohmann::json identity = identity_of(config);
  for (const auto& [name, value] : identity.items()) {
    if (earlier[name] == value) continue;
    if (winds_back) return false;
    throw std::runtime_error(config.output.string() + " holds a run with --" + name + " " + earlier[name].dump() +
                             ", not " + value.dump() +
                             "; choose another --output, or go on from it with --resume_from");
  }
  if (source.empty() || is_same(earlier["resume_from"].get<std::string>(), source)) return true;
  if (winds_back) return false;
  throw std::runtime_error(config.output.string() + " holds a run that did not start from " + source.string() +
                           "; choose another --output");
}

}  // namespace train
