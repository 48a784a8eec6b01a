// The options of a run.
#pragma once

#include <cstdint>
#include <filesystem>
#include <idist/parallel.hpp>
#include <nlohmann/json.hpp>
#include <string>

namespace train {

struct Config {
  std::string dataset = "fashion-mnist";
  std::filesystem::path data;
  std::string model;
  std::filesystem::path output = "output";
  std::filesystem::path resume_from;

  int epochs = 5;
  int batch_size = 512;
  double lr = 0;
  double momentum = 0.9;
  double weight_decay = 1e-4;
  double warmup_epochs = 0;
  std::uint64_t seed = 543;
  bool with_amp = false;
  bool sync_bn = false;

  int num_workers = 0;
  int validate_every = 3;
  int checkpoint_every = 200;
  int log_every = 15;

  idist::ParallelOptions parallel;
};

// The options that make a run what it is. A checkpoint with others belongs to another run.
inline nlohmann::json identity_of(const Config& config) {
  return {{"dataset", config.dataset},
          {"model", config.model},
          {"batch_size", config.batch_size},
          {"lr", config.lr},
          {"momentum", config.momentum},
          {"weight_decay", config.weight_decay},
          {"warmup_epochs", config.warmup_epochs},
          {"seed", config.seed}};
}

inline nlohmann::json describe(const Config& config) {
  nlohmann::json all = identity_of(config);
  all.update({{"data", config.data.string()},
              {"resume_from", config.resume_from.string()},
              {"epochs", config.epochs},
              {"with_amp", config.with_amp},
              {"sync_bn", config.sync_bn},
              {"num_workers", config.num_workers},
              {"validate_every", config.validate_every},
              {"checkpoint_every", config.checkpoint_every},
              {"log_every", config.log_every}});
  return all;
}

}  // namespace train
