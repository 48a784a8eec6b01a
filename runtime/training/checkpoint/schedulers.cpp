// The state of LibTorch's schedulers, which they keep to themselves.
#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

#include <idist/training/detail/tracked.hpp>
#include <nlohmann/json.hpp>

namespace idist::detail {
namespace {

using torch::optim::LRScheduler;
using Plateau = torch::optim::ReduceLROnPlateauScheduler;

struct StepCount : LRScheduler {
  static unsigned& of(LRScheduler& scheduler) { return scheduler.*&StepCount::step_count_; }
};

std::tuple<float&, int&, int&, int&> progress_of(Plateau& scheduler);

// An explicit instantiation may name private members.
template <auto... Members>
struct PlateauProgress {
  friend std::tuple<float&, int&, int&, int&> progress_of(Plateau& scheduler) { return {scheduler.*Members...}; }
};
template struct PlateauProgress<&Plateau::best, &Plateau::num_bad_epochs, &Plateau::cooldown_counter,
                                &Plateau::last_epoch>;

}  // namespace

JsonState json_state_of(LRScheduler* scheduler) {
  return {[scheduler] { return nlohmann::json(StepCount::of(*scheduler)); },
          [scheduler](const nlohmann::json& state) { state.get_to(StepCount::of(*scheduler)); }};
}

JsonState json_state_of(Plateau* scheduler) {
  using Progress = std::tuple<float, int, int, int>;
  return {[scheduler] { return nlohmann::json(Progress(progress_of(*scheduler))); },
          [scheduler](const nlohmann::json& state) { progress_of(*scheduler) = state.get<Progress>(); }};
}

}  // namespace idist::detail
