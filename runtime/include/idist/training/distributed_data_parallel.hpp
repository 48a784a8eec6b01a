// One replica of a model on each rank, with gradients averaged during the backward pass.
#pragma once

#include <cstddef>
#include <functional>
#include <idist/group.hpp>
#include <idist/training/compression.hpp>
#include <idist/training/detail/module.hpp>
#include <idist/training/detail/tensors.hpp>
#include <memory>
#include <utility>
#include <vector>

#pragma GCC visibility push(default)
namespace idist {

struct DdpOptions {
  /// For ranks whose graphs differ in more than which parameters they use, as docs/reference/training.md lists.
  bool find_unused_parameters = false;
  /// Ends each averaged backward pass with the first rank's buffers on every rank.
  bool broadcast_buffers = true;
  /// Gradients stay in their buckets anyway, unless the program keeps them from one step to the next. With this they
  /// always do, and so change while the next backward pass runs.
  bool gradient_as_bucket_view = false;
  /// A bucket is sent once it holds this much. The first is cut at 1 MiB, so that sending starts early.
  std::size_t bucket_bytes = std::size_t{25} << 20;
  Compression compression = Compression::None;
  Group group;
};

struct JoinOptions {
  /// True gives every sample the same weight. False averages over the ranks that still have batches.
  bool divide_by_initial_world_size = true;
};

namespace detail {
class Synchronizer {
 public:
  virtual ~Synchronizer() = default;
  virtual void after_forward(const std::vector<at::Tensor*>& outputs) = 0;
  // Returns the earlier setting.
  virtual bool set_averaging(bool on) = 0;
  virtual void join(const std::function<void()>& loop, const JoinOptions& options) = 0;
};
// Null in a job where the model has no other rank.
std::shared_ptr<Synchronizer> make_synchronizer(const std::shared_ptr<torch::nn::Module>& module,
                                                const DdpOptions& options);
void broadcast_buffers(const torch::nn::Module& module, const Group& group);
}  // namespace detail

/// Says that these tensors are meant to differ between the ranks, which is otherwise an error once they are trained.
/// A Checkpoint then saves each rank's own. Called before auto_model, it also keeps a model's tensors out of the
/// broadcast and the averaging.
void allow_to_differ(const std::vector<at::Tensor>& tensors);

/// Backward passes that run while it lives are not averaged, and their gradients add up on each rank.
class [[nodiscard]] NoSync {
 public:
  explicit NoSync(std::shared_ptr<detail::Synchronizer> synchronizer)
      : synchronizer_(std::move(synchronizer)), earlier_(synchronizer_ && synchronizer_->set_averaging(false)) {}
  NoSync(NoSync&&) noexcept = default;
  NoSync& operator=(NoSync&&) = delete;
  ~NoSync() {
    if (synchronizer_) synchronizer_->set_averaging(earlier_);
  }

 private:
  std::shared_ptr<detail::Synchronizer> synchronizer_;
  bool earlier_;
};

/// Every backward pass that reaches the module is averaged, however its forward pass was called. Copies share the
/// module. Forward passes communicate nothing, so ranks may evaluate unequal shares.
template <class Module>
class DistributedDataParallel : public detail::Holder<Module> {
 public:
  /// Takes a module, a holder or a shared_ptr, already on its device. Collective: throws MismatchError if the ranks'
  /// models differ, and otherwise gives them all the first rank's parameters and buffers.
  template <class Model>
  // NOLINTNEXTLINE(performance-unnecessary-value-param): a plain module is moved from
  explicit DistributedDataParallel(Model model, const DdpOptions& options = {})
      : detail::Holder<Module>(detail::share(std::move(model))),
        group_(options.group),
        synchronizer_(detail::make_synchronizer(this->ptr(), options)) {}

  template <class... Inputs>
  auto forward(Inputs&&... inputs) const {
    auto output = (*this)->forward(std::forward<Inputs>(inputs)...);
    if (synchronizer_) synchronizer_->after_forward(detail::tensors_in(output));
    return output;
  }
  template <class... Inputs>
  auto operator()(Inputs&&... inputs) const {
    return forward(std::forward<Inputs>(inputs)...);
  }

  NoSync no_sync() const { return NoSync(synchronizer_); }

  /// Runs a training loop whose length differs between ranks. A rank that has finished contributes zero gradients
  /// until all have. Then it takes from one that finished last the models, the results of auto_optim, the schedules and
  /// scalers, and what a Checkpoint tracks. `loop` may save, commit and call stop_requested(), but no other collective.
  void join(const std::function<void()>& loop, const JoinOptions& options = {}) const {
    synchronizer_ ? synchronizer_->join(loop, options) : loop();
  }

  /// Gives every rank the first rank's buffers now. Collective.
  void sync_buffers() const { detail::broadcast_buffers(**this, group_); }

 private:
  Group group_;
  std::shared_ptr<detail::Synchronizer> synchronizer_;
};

template <class Model>
DistributedDataParallel(Model, const DdpOptions& = {}) -> DistributedDataParallel<detail::ModuleOf<Model>>;

}  // namespace idist
#pragma GCC visibility pop
