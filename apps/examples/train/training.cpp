#include "apps/examples/train/training.hpp"

#include <torch/optim/sgd.h>

#include <algorithm>
#include <cmath>
#include <idist/supervision.hpp>
#include <idist/training/auto_model.hpp>
#include <idist/training/checkpoint.hpp>
#include <idist/training/loader.hpp>
#include <idist/training/logger.hpp>
#include <idist/training/metrics.hpp>
#include <idist/training/mixed_precision.hpp>
#include <idist/training/optimizer.hpp>
#include <idist/training/schedule.hpp>
#include <stdexcept>
#include <utility>

#include "apps/examples/train/dataset.hpp"
#include "apps/examples/train/models.hpp"
#include "apps/examples/train/progress.hpp"
#include "apps/examples/train/report.hpp"
#include "apps/examples/train/resume.hpp"

namespace train {
namespace {

using Loader = idist::DataLoader<torch::data::Example<>>;

Splits read_data(const Config& config) {
  if (config.dataset == "fashion-mnist") return read_fashion_mnist(config.data);
  if (config.dataset == "cifar10") return read_cifar10(config.data);
  return make_synthetic();
}

std::size_t job_batch(const Config& config) {
  const auto given = static_cast<std::size_t>(config.batch_size);
  return config.batch_size < idist::get_world_size() ? given * idist::get_world_size() : given;
}

Loader make_loader(const Config& config, Images images, Shape shape, bool training) {
  const auto batch_size = static_cast<std::size_t>(config.batch_size);
  const bool fills_a_batch = images.labels.size() >= job_batch(config);
  return idist::auto_dataloader(ImageDataset(std::move(images), shape, training && config.model == "resnet18"),
                                {.batch_size = batch_size,
                                 .shuffle = training,
                                 .drop_last = training && fills_a_batch,
                                 .exact = !training,
                                 .num_workers = static_cast<std::size_t>(config.num_workers),
                                 .seed = config.seed});
}

torch::optim::SGDOptions sgd_options(const Config& config) {
  return torch::optim::SGDOptions(config.lr)
      .momentum(config.momentum)
      .weight_decay(config.weight_decay)
      .nesterov(config.momentum > 0);
}

std::vector<idist::PiecewiseLinear::Milestone> milestones(const Config& config, std::size_t steps_per_epoch) {
  const auto step_at = [&](double epoch) { return std::llround(epoch * static_cast<double>(steps_per_epoch)); };
  const std::int64_t peak = step_at(config.warmup_epochs);
  return {{0, 0}, {peak, config.lr}, {std::max<std::int64_t>(peak, step_at(config.epochs)), 0}};
}

// --resume_from may come with other data or another seed. The epoch that was under way then starts again.
struct LoaderPosition {
  nlohmann::json state() const { return loader.state(); }
  void load_state(const nlohmann::json& state) {
    try {
      loader.load_state(state);
    } catch (const idist::Error&) {
      if (!may_change) throw;
      loader.set_epoch(state.at("epoch"));
    }
  }

  Loader& loader;
  bool may_change = false;
};

class Trainer {
 public:
  Trainer(const Config& config, Splits data, Shape shape)
      : config_(config),
        train_loader_(make_loader(config, std::move(data.train), shape, /*training=*/true)),
        test_loader_(make_loader(config, std::move(data.test), shape, /*training=*/false)),
        model_(idist::auto_model(make_model(config.model, shape, config.sync_bn), {.sync_bn = config.sync_bn})),
        optimizer_(idist::auto_optim(torch::optim::SGD(model_->parameters(), sgd_options(config)))),
        schedule_(optimizer_, milestones(config, train_loader_.size())),
        // The CPU computes in bfloat16, whose range needs no scaling.
        scaler_({.enabled = config.with_amp && idist::device().is_cuda()}),
        report_(config) {
    checkpoint_.track("model", model_).track("optimizer", optimizer_);
    checkpoint_.track("scaler", scaler_).track("loader", position_);
    checkpoint_.track("recent_loss", recent_loss_).track("loss", loss_).track("accuracy", accuracy_);
    checkpoint_.track("report", report_).track("config", description_);
    best_.track("model", model_);
  }

  Outcome run() {
    resume();
    report_.start(step_);
    while (train_loader_.epoch() < config_.epochs) {
      if (train_epoch() == Outcome::stopped) {
        log_->info("stopping on request at step {}, saved as {}", step_, checkpoint_.save(step_).string());
        return Outcome::stopped;
      }
      if (train_loader_.epoch() < config_.epochs && due(train_loader_.epoch(), config_.validate_every)) validate();
    }
    checkpoint_.save(step_);
    report_.finish(validate());
    return Outcome::finished;
  }

 private:
  static bool due(std::int64_t count, int interval) { return interval > 0 && count % interval == 0; }

  void resume() {
    const bool own = continues_own_run(config_);
    if (!own && config_.resume_from.empty()) return;
    position_.may_change = !own;
    step_ = own ? checkpoint_.resume().value_or(0) : checkpoint_.load(config_.resume_from);
    log_->info("resumed at step {} from {}", step_, own ? checkpoint_.resumed_from() : config_.resume_from.string());

    // From the samples, since the batch size may have changed.
    const auto samples = train_loader_.state().at("samples").get<std::size_t>();
    epoch_step_ = static_cast<std::int64_t>(samples / job_batch(config_));
    if (const auto begun = train_loader_.epoch() + (samples > 0 ? 1 : 0); begun > config_.epochs) {
      throw std::runtime_error(
          fmt::format("that run has reached epoch {}, past --epochs {}; raise it, or choose another --output", begun,
                      config_.epochs));
    }

    // The command line's settings outrank the checkpoint's.
    optimizer_.param_groups().front().set_options(std::make_unique<torch::optim::SGDOptions>(sgd_options(config_)));
    schedule_.set_step((train_loader_.epoch() * static_cast<std::int64_t>(train_loader_.size())) + epoch_step_);
    description_ = describe(config_);
    // From here on, a restart finds a checkpoint of this run.
    if (!own) checkpoint_.save(step_);
  }

  Outcome train_epoch() {
    const std::string title = fmt::format("epoch {}/{}", train_loader_.epoch() + 1, config_.epochs);
    model_->train();
    {
      Progress progress(idist::get_rank() == 0, title, epoch_step_, train_loader_.size(), job_batch(config_));
      for (auto& batch : train_loader_) {
        train_step(batch);
        progress.advance();
        if (due(step_, config_.log_every)) progress.report(report_recent_steps());
        checkpoint_.commit(step_);
        if (idist::stop_requested()) return Outcome::stopped;
        if (due(step_, config_.checkpoint_every)) checkpoint_.save(step_);
      }
    }
    const double loss = loss_.compute(), accuracy = accuracy_.compute();
    log_->info("{}: training loss {:.4f}, accuracy {:.4f}", title, loss, accuracy);
    report_.add("train/loss", loss, step_);
    report_.add("train/accuracy", accuracy, step_);
    loss_.reset();
    accuracy_.reset();
    epoch_step_ = 0;
    return Outcome::finished;
  }

  void train_step(const torch::data::Example<>& batch) {
    const auto [scores, loss] = forward(batch);
    optimizer_.zero_grad();
    scaler_.scale(loss).backward();
    scaler_.step(optimizer_);
    scaler_.update();
    schedule_.step();
    ++step_;
    ++epoch_step_;

    recent_loss_.update(loss, batch.target.size(0));
    loss_.update(loss, batch.target.size(0));
    accuracy_.update(scores, batch.target);
  }

  std::pair<torch::Tensor, torch::Tensor> forward(const torch::data::Example<>& batch) {
    const idist::Autocast autocast({.enabled = config_.with_amp});
    const torch::Tensor scores = model_(batch.data);
    return {scores, torch::cross_entropy_loss(scores, batch.target)};
  }

  double report_recent_steps() {
    const double loss = recent_loss_.compute();
    recent_loss_.reset();
    report_.add("train/batch_loss", loss, step_);
    report_.add("train/lr", schedule_.value(), step_);
    return loss;
  }

  Result validate() {
    const torch::NoGradGuard no_grad;
    model_->eval();
    // On the backend horovod, each rank has batch norm statistics of its own until now.
    model_.sync_buffers();
    idist::Mean mean_loss;
    idist::Accuracy accuracy;
    for (auto& batch : test_loader_) {
      const auto [scores, loss] = forward(batch);
      mean_loss.update(loss, batch.target.size(0));
      accuracy.update(scores, batch.target);
    }

    const Result result{accuracy.compute(), mean_loss.compute(), accuracy.count()};
    log_->info("epoch {}/{}: validation loss {:.4f}, accuracy {:.4f}", train_loader_.epoch(), config_.epochs,
               result.loss, result.accuracy);
    report_.add("validation/loss", result.loss, step_);
    report_.add("validation/accuracy", result.accuracy, step_);
    best_.save_if_best(step_, result.accuracy);
    return result;
  }

  const Config& config_;
  nlohmann::json description_ = describe(config_);
  std::shared_ptr<spdlog::logger> log_ = idist::setup_logger("train");
  Loader train_loader_;
  Loader test_loader_;
  LoaderPosition position_{train_loader_};
  idist::AutoModel<torch::nn::SequentialImpl> model_;
  idist::AutoOptimizer<torch::optim::SGD> optimizer_;
  idist::PiecewiseLinear schedule_;
  idist::GradScaler scaler_;
  Report report_;

  std::int64_t step_ = 0;
  std::int64_t epoch_step_ = 0;
  idist::Mean recent_loss_;
  idist::Mean loss_;
  idist::Accuracy accuracy_;
  idist::Checkpoint checkpoint_{{.directory = config_.output}};
  idist::Checkpoint best_{{.directory = config_.output, .prefix = "best"}};
};

}  // namespace

Outcome run(const Config& config) {
  // Until this first call, the signals end the process.
  if (idist::stop_requested()) return Outcome::stopped;
  idist::manual_seed(config.seed + idist::get_rank());
  Splits data = read_data(config);
  idist::setup_logger("train")->info("{} on {}: {} training and {} test images; world size {}, backend {}, device {}",
                                     config.model, config.dataset, data.train.labels.size(), data.test.labels.size(),
                                     idist::get_world_size(), idist::backend(), idist::device().str());
  const Shape shape = input_shape(config.model, data.train.shape);
  return Trainer(config, std::move(data), shape).run();
}

}  // namespace train
