// What DistributedDataParallel does around its Reducer: it makes the replicas equal, shares their buffers, and under
// join() has ranks without batches answer the calls of the others.
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <idist/error.hpp>
#include <idist/training/distributed_data_parallel.hpp>
#include <idist/training/sync_batch_norm.hpp>
#include <idist/values.hpp>

#include "runtime/training/parallel/reducer.hpp"
#include "runtime/training/parallel/replica.hpp"

namespace idist::detail {
namespace {

// What a rank is about to do. Under join() the ranks tell each other, and those that are done make the same calls.
enum class Intent { Done, Order, Average };

class BucketSynchronizer final : public Synchronizer {
 public:
  BucketSynchronizer(const torch::nn::Module& module, DdpOptions options)
      : module_(module),
        options_(std::move(options)),
        source_(group().ranks().front()),
        buffers_(distinct_tensors(module.named_buffers().pairs())),
        reducer_(module, options_, {[this] { announce(Intent::Average); }, [this] { share_buffers(); }}) {
    verify_replicas(module, group());
    broadcast_state(module, source_, group());
  }

  void before_forward() override {
    if (averages()) reducer_.check_last_pass();
  }

  void after_forward(const std::vector<at::Tensor*>& outputs) override {
    if (!averages()) return;
    if (!reducer_.has_buckets()) {
      announce(Intent::Order);
      adopt_order(reducer_.completion_order(outputs));
    }
    if (options_.find_unused_parameters && outputs.empty()) {
      throw Error("find_unused_parameters sees no tensor in the model's output; a struct lists its own in tensors()");
    }
    reducer_.expect_backward(outputs);
  }

  bool set_averaging(bool on) override { return std::exchange(averaging_, on); }

  void join(const std::function<void()>& loop, const JoinOptions& options) override {
    if (joining_) throw Error("join() cannot be nested");
    for (const auto& layer : module_.named_modules("", /*include_self=*/false)) {
      if (layer.value()->as<SyncBatchNorm>() != nullptr && layer.value()->is_training()) {
        throw Error("join() cannot stand in for the SyncBatchNorm '" + layer.key() + "'; pass empty batches instead");
      }
    }
    joining_ = options;
    const auto leave = c10::make_scope_exit([&] {
      joining_.reset();
      source_ = group().ranks().front();
      reducer_.divisor = group().size();
    });
    loop();
    reducer_.check_last_pass();
    for (Intent others{}; (others = announce(Intent::Done)) != Intent::Done;) {
      others == Intent::Order ? adopt_order({}) : reducer_.contribute_zeros();
    }
    broadcast_state(module_, source_, group());
  }

 private:
  const Group& group() const { return options_.group; }
  bool averages() const { return !reducer_.is_empty() && averaging_ && c10::GradMode::is_enabled(); }
  void adopt_order(const std::vector<std::size_t>& mine) { reducer_.make_buckets(broadcast(mine, source_, group())); }

  // Python does this before the next forward pass, which hangs an evaluation in which some rank has no batch.
  void share_buffers() const {
    if (options_.broadcast_buffers) broadcast_fused(buffers_, source_, group());
  }

  // Returns what the ranks that are not done intend, and makes the first of them the source of buffers.
  Intent announce(Intent mine) {
    if (!joining_) return mine;
    const std::vector<int> intents = all_gather(static_cast<int>(mine), group());
    const auto busy = [](int intent) { return intent != static_cast<int>(Intent::Done); };
    const auto first = std::ranges::find_if(intents, busy);
    if (first == intents.end()) return Intent::Done;
    source_ = group().ranks()[first - intents.begin()];
    const auto busy_ranks = static_cast<double>(std::ranges::count_if(intents, busy));
    if (!joining_->divide_by_initial_world_size) reducer_.divisor = busy_ranks;
    return static_cast<Intent>(*first);
  }

  const torch::nn::Module& module_;
  DdpOptions options_;
  int source_;
  std::vector<at::Tensor> buffers_;
  bool averaging_ = true;
  std::optional<JoinOptions> joining_;
  Reducer reducer_;
};

}  // namespace

std::shared_ptr<Synchronizer> make_synchronizer(const torch::nn::Module& module, const DdpOptions& options) {
  if (!options.group.is_member() || options.group.size() == 1) return nullptr;
  return std::make_shared<BucketSynchronizer>(module, options);
}

}  // namespace idist::detail
