// What a run leaves for others to read: TensorBoard's events as it goes, and run.json and the result line at its end.
#pragma once

#include <cstdint>
#include <idist/training/tensorboard.hpp>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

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
  explicit Report(Config config);

  // `step` steps are done already.
  void start(std::int64_t step);
  void add(const std::string& tag, double value, std::int64_t step);
  void finish(const Result& result) const;

  // For idist::Checkpoint, so that a resumed run reports its whole history, and each step once.
  nlohmann::json state() const { return history_; }
  void load_state(const nlohmann::json& state) { history_ = state; }

 private:
  Config config_;
  std::optional<idist::TensorBoardLogger> board_;
  // Pairs of step and value, by tag.
  nlohmann::json history_ = nlohmann::json::object();
};

}  // namespace train
