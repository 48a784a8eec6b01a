// Saving and restoring a run. A file is complete and on disk before it gets its name, and only then are older ones
// removed. One rank reads and writes for all, so the nodes need not share a file system.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <idist/group.hpp>
#include <idist/training/checkpoint_error.hpp>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <variant>

namespace torch::nn {
class Module;
}
namespace torch::optim {
class Optimizer;
class LRScheduler;
}  // namespace torch::optim

#pragma GCC visibility push(default)
namespace idist {

struct CheckpointOptions {
  std::filesystem::path directory;
  /// Files are named PREFIX_STEP.pt, or PREFIX_STEP_score=SCORE.pt.
  std::string prefix = "checkpoint";
  /// How many of the last files stay, and how many of the best. 0 keeps all.
  std::size_t keep = 2;
  /// Whether loading restores each rank's random number generators.
  bool restore_rng = true;
  /// Its first rank reads and writes.
  Group group;
};

namespace detail {
class Commits;
struct JsonState {
  std::function<nlohmann::json()> get;
  std::function<void(const nlohmann::json&)> set;
};
using Tracked =
    std::variant<torch::nn::Module*, torch::optim::Optimizer*, torch::optim::LRScheduler*, at::Tensor*, JsonState>;
}  // namespace detail

/// Every member but track() and resumed_from() is collective. A load that throws leaves the tracked objects as they
/// were: to that end it asks each for its state first.
class Checkpoint {
 public:
  explicit Checkpoint(CheckpointOptions options);

  /// Adds an object to what is saved and loaded; it must outlive this one. That is a module or a wrapper of one, an
  /// optimizer, a LibTorch scheduler, a tensor, anything with state() and load_state(), or a value that converts to
  /// and from JSON. The first rank's is saved, and all ranks get it back.
  template <class T>
  Checkpoint& track(const std::string& name, T& object) {
    if constexpr (requires { detail::Tracked(&object); }) {
      return add(name, &object);
    } else if constexpr (requires { object.load_state(object.state()); }) {
      return add(name, detail::JsonState{[&object] { return nlohmann::json(object.state()); },
                                         [&object](const nlohmann::json& state) { object.load_state(state); }});
    } else if constexpr (requires { detail::Tracked(&*object); }) {
      return add(name, &*object);
    } else {
      return add(name, detail::JsonState{[&object] { return nlohmann::json(object); },
                                         [&object](const nlohmann::json& state) { object = state.get<T>(); }});
    }
  }

  /// Writes a file and returns its path. Files of later steps, which a run that was wound back left, are renamed to
  /// end in ".superseded".
  std::filesystem::path save(std::int64_t step) const;
  /// Writes a file if `score` is among the `keep` highest in the directory. NaN never is.
  std::optional<std::filesystem::path> save_if_best(std::int64_t step, double score) const;
  /// Hands each rank's tracked objects to idistrun, which keeps them in memory through the loss of any worker or of any
  /// one node. It does nothing if the job cannot restart, or has another launcher. The group must be the whole job.
  void commit(std::int64_t step) const;

  /// Loads the job's last commit, or the last whole file of save() if that has a later step, and returns the step; or
  /// nothing if there is neither. Damaged files after it are named in a warning and renamed to end in ".corrupt". It is
  /// an error if there have been commits or files, and none of them is whole.
  std::optional<std::int64_t> resume() const;
  /// What resume() has loaded: "memory", "--state-dir" or a file's path. It is empty if nothing.
  std::string resumed_from() const;
  /// Loads one file, or the last whole one in a directory, and returns its step. It may hold more than is tracked.
  std::int64_t load(const std::filesystem::path& path) const;
  /// The whole file with the highest score. Damaged ones are treated as by resume().
  std::optional<std::filesystem::path> best() const;

 private:
  Checkpoint& add(const std::string& name, detail::Tracked object);

  CheckpointOptions options_;
  std::map<std::string, detail::Tracked> tracked_;
  std::shared_ptr<detail::Commits> commits_;
};

}  // namespace idist
#pragma GCC visibility pop
