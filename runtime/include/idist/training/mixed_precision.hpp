// Training with 16-bit arithmetic.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/optim/optimizer.h>

#include <cstdint>
#include <idist/training/detail/tracked.hpp>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>

#pragma GCC visibility push(default)
namespace idist {

struct AutocastOptions {
  bool enabled = true;
  /// kHalf or kBFloat16. The default is kHalf on a GPU and kBFloat16 on the CPU and XLA.
  std::optional<at::ScalarType> dtype;
  /// The default is that of device().
  std::optional<c10::DeviceType> device_type;
};

/// While it lives, this thread's operations run in 16 bits where that is safe. Wrap the forward pass and the loss.
class [[nodiscard]] Autocast {
 public:
  explicit Autocast(const AutocastOptions& options = {});
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  c10::DeviceType device_type_;
  bool was_enabled_;
  at::ScalarType earlier_dtype_;
};

struct GradScalerOptions {
  bool enabled = true;
  double init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  /// The scale grows after this many steps in a row without overflow.
  std::int64_t growth_interval = 2000;
};

/// Scales the loss so that float16 gradients do not vanish, and skips the steps in which they overflow.
/// It looks at gradients that are already averaged, so all ranks decide alike.
class GradScaler : detail::Joinable {
 public:
  explicit GradScaler(const GradScalerOptions& options = {});

  at::Tensor scale(const at::Tensor& loss) const;
  /// Gives the gradients their true size, for clipping. step() does it if this was not called.
  void unscale(torch::optim::Optimizer& optimizer);
  /// Returns whether the optimizer stepped. To know that, it waits for the GPU once, as Python's does.
  bool step(torch::optim::Optimizer& optimizer);
  /// Adjusts the scale. Call it once in each iteration, after every optimizer's step.
  void update();
  double get_scale() const { return options_.enabled ? scale_ : 1; }

  /// For Checkpoint.
  nlohmann::json state() const;
  void load_state(const nlohmann::json& state);

 private:
  struct Progress {
    // Reading the flag waits for its device, so that is put off until the answer is needed.
    bool overflowed();

    at::Tensor found_overflow;
    std::optional<bool> answer;
    bool stepped = false;
  };

  detail::TrackedObjects missed_state(const Group& joining) override;

  GradScalerOptions options_;
  double scale_;
  std::int64_t good_steps_ = 0;
  std::map<torch::optim::Optimizer*, Progress> unscaled_;
};

}  // namespace idist
#pragma GCC visibility pop
