#include "apps/examples/train/config.hpp"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <nlohmann/json.hpp>

namespace train {
namespace {

// Accepts --batch-size beside --batch_size.
std::string spellings(const std::string& name) {
  std::string dashed = name;
  std::ranges::replace(dashed, '_', '-');
  return dashed == name ? name : name + "," + dashed;
}

// Unlike CLI::Range, this refuses NaN.
CLI::Validator between(int least, int most) {
  const auto check = [=](const std::string& text) -> std::string {
    double value = 0;
    if (CLI::detail::lexical_cast(text, value) && value >= least && value <= most) return {};
    return "'" + text + "' is no number from " + std::to_string(least) + " to " + std::to_string(most);
  };
  return {check, ""};
}

void declare_options(CLI::App& app, Config& config) {
  const auto option = [&](const char* name, auto& value, const char* help) {
    return app.add_option(spellings(name), value, help);
  };
  constexpr int many = 1'000'000'000;
  const auto number = [&](const char* name, auto& value, int least, const char* help) {
    return option(name, value, help)->check(between(least, many))->capture_default_str();
  };

  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  option("--dataset", config.dataset, "The images")
      ->check(CLI::IsMember({"fashion-mnist", "cifar10", "synthetic"}))
      ->capture_default_str();
  option("--data", config.data, "The folder with the data set's files");
  option("--model", config.model, "Default: resnet18 for cifar10, else cnn")
      ->check(CLI::IsMember({"mlp", "cnn", "resnet18"}));
  option("--output", config.output, "The folder for checkpoints and logs; a run found there goes on")
      ->capture_default_str();
  option("--resume_from", config.resume_from, "A checkpoint, or another run's folder, to start from");

  app.option_defaults()->group("Training");
  number("--epochs", config.epochs, 1, "Passes over the training images");
  number("--batch_size", config.batch_size, 1, "Images in a step, over all ranks");
  number("--lr", config.lr, 0, "The peak learning rate. Default: 0.4 for resnet18, else 0.1")->default_str("");
  number("--momentum", config.momentum, 0, "Nesterov momentum")->check(between(0, 1));
  number("--weight_decay", config.weight_decay, 0, "L2 penalty");
  number("--warmup_epochs", config.warmup_epochs, 0, "Epochs until the peak rate. Default: 1 for resnet18, else 0")
      ->default_str("");
  option("--seed", config.seed, "Each rank adds its rank")->capture_default_str();
  app.add_flag(spellings("--with_amp"), config.with_amp, "Mixed precision: float16 on GPUs, bfloat16 on CPUs");
  app.add_flag(spellings("--sync_bn"), config.sync_bn, "Batch normalisation over all ranks");
  number("--num_workers", config.num_workers, 0, "Loader threads on each node")->check(between(0, 1024));
  number("--validate_every", config.validate_every, 0, "In epochs; 0 validates at the end only");
  number("--checkpoint_every", config.checkpoint_every, 0, "In steps; 0 saves at the end only");
  number("--log_every", config.log_every, 0, "In steps; 0 logs once an epoch");

  app.option_defaults()->group("Distribution");
  option("--backend", config.parallel.backend, "auto, or a backend of the idist library")->capture_default_str();
  auto* spawns = option("--nproc_per_node", config.parallel.nproc_per_node, "Start this many workers, with no launcher")
                     ->check(between(1, 4096));
  option("--nnodes", config.parallel.nnodes, "The number of nodes that do so")->needs(spawns);
  option("--node_rank", config.parallel.node_rank, "This node's number")->needs(spawns);
  option("--master_addr", config.parallel.master_addr, "Where the nodes meet")->needs(spawns);
  option("--master_port", config.parallel.master_port, "The port there")->needs(spawns);
}

}  // namespace

std::variant<Config, int> parse_arguments(int argc, char** argv) {
  Config config;
  CLI::App app("Trains an image classifier with the idist library.", "train");
  declare_options(app, config);
  try {
    app.parse(argc, argv);
    if (config.dataset != "synthetic" && config.data.empty()) {
      throw CLI::ValidationError("--dataset " + config.dataset + " needs --data, the folder with its files");
    }
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }

  if (config.output.empty()) config.output = ".";
  if (config.model.empty()) config.model = config.dataset == "cifar10" ? "resnet18" : "cnn";
  const bool recipe = config.model == "resnet18";
  if (app.count("--lr") == 0) config.lr = recipe ? 0.4 : 0.1;
  if (app.count("--warmup_epochs") == 0) config.warmup_epochs = recipe ? 1 : 0;
  return config;
}

nlohmann::json identity_of(const Config& config) {
  return {{"dataset", config.dataset},
          {"model", config.model},
          {"batch_size", config.batch_size},
          {"lr", config.lr},
          {"momentum", config.momentum},
          {"weight_decay", config.weight_decay},
          {"warmup_epochs", config.warmup_epochs},
          {"seed", config.seed}};
}

nlohmann::json describe(const Config& config) {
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
