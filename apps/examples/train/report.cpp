#include "apps/examples/train/report.hpp"

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <idist/context.hpp>
#include <stdexcept>
#include <utility>

namespace train {
namespace {

constexpr int run_json_version = 1;

// A path need not be UTF-8.
std::string text_of(const nlohmann::json& value) {
  return value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

nlohmann::json settings_of(const Config& config) {
  nlohmann::json settings = describe(config);
  settings.update({{"backend", idist::backend()}, {"world_size", idist::get_world_size()}});
  return settings;
}

}  // namespace

Report::Report(Config config) : config_(std::move(config)) {}

void Report::start(std::int64_t step) {
  board_.emplace(config_.output / "tensorboard", idist::TensorBoardOptions{.purge_step = step + 1});
  // Indented, it is code to Markdown.
  board_->add_text("config", "    " + text_of(settings_of(config_)), step);
  // The file marks a run that is finished.
  if (idist::get_rank() == 0) std::filesystem::remove(config_.output / "run.json");
}

void Report::add(const std::string& tag, double value, std::int64_t step) {
  board_->add_scalar(tag, value, step);
  history_[tag].push_back({step, value});
}

void Report::finish(const Result& result) const {
  if (idist::get_rank() != 0) return;
  const nlohmann::json run{
      {"version", run_json_version},
      {"config", settings_of(config_)},
      {"history", history_},
      {"result", {{"accuracy", result.accuracy}, {"loss", result.loss}, {"samples", result.samples}}}};
  const std::filesystem::path partial = config_.output / "run.json.partial";
  if (!(std::ofstream(partial) << text_of(run) << '\n' << std::flush)) {
    throw std::runtime_error("cannot write " + partial.string() + ": " + std::strerror(errno));
  }
  std::filesystem::rename(partial, config_.output / "run.json");

  std::printf("result accuracy=%.4f loss=%.4f samples=%lld world_size=%d\n", result.accuracy, result.loss,
              static_cast<long long>(result.samples), idist::get_world_size());
  std::fflush(stdout);
}

}  // namespace train
