// What a run leaves for others to read: TensorBoard's events as it goes, and run.json and the result line at its end.
#pragma once

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <idist/context.hpp>
#include <idist/training/tensorboard.hpp>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "apps/examples/train/config.hpp"

namespace train {

struct Result {
  double accuracy;
  double loss;
  std::int64_t samples;
};

// Only rank 0 writes.
class Report {
 public:
  explicit Report(Config config) : config_(std::move(config)) {}

  // `step` steps are done already.
  void start(std::int64_t step) {
    tensorboard_.emplace(config_.output / "tensorboard", idist::TensorBoardOptions{.purge_step = step + 1});
    // Indented, it is code to Markdown.
    tensorboard_->add_text("config", "    " + text_of(settings()), step);
    // The file marks a run that is finished.
    if (idist::get_rank() == 0) std::filesystem::remove(config_.output / "run.json");
  }

  void add(const std::string& tag, double value, std::int64_t step) {
    tensorboard_->add_scalar(tag, value, step);
    history_[tag].push_back({step, value});
  }

  void finish(const Result& result) const {
    if (idist::get_rank() != 0) return;
    const nlohmann::json run{
        {"version", run_json_version},
        {"config", settings()},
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

  // For idist::Checkpoint, so that a resumed run reports its whole history, and each step once.
  nlohmann::json state() const { return history_; }
  void load_state(const nlohmann::json& state) { history_ = state; }

 private:
  static constexpr int run_json_version = 1;

  // A path need not be UTF-8.
  static std::string text_of(const nlohmann::json& value) {
    return value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  }

  nlohmann::json settings() const {
    nlohmann::json all = describe(config_);
    all.update({{"backend", idist::backend()}, {"world_size", idist::get_world_size()}});
    return all;
  }

  Config config_;
  std::optional<idist::TensorBoardLogger> tensorboard_;
  // Pairs of step and value, by tag.
  nlohmann::json history_ = nlohmann::json::object();
};

}  // namespace train
