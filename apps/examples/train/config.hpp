// The command line.
#pragma once

#include <cstdint>
#include <filesystem>
#include <idist/parallel.hpp>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <variant>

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

// Returns the exit code instead, after --help or a mistake.
std::variant<Config, int> parse_arguments(int argc, char** argv);

// The options that make a run what it is. A checkpoint with others belongs to another run.
nlohmann::json identity_of(const Config& config);

nlohmann::json describe(const Config& config);

}  // namespace train
