// Saving and restoring a run. A file is complete and on disk before it gets its name, and only then are older ones
// removed. One rank reads and writes for all, so the nodes need not share a file system.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <idist/group.hpp>
#include <idist/training/checkpoint_error.hpp>
#include <idist/training/detail/tracked.hpp>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <type_traits>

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

struct TrackOptions {
  /// Each rank has a state of its own, so a file loads only on as many ranks as saved it.
  bool per_rank = false;
  /// The object stays as it is if a file has nothing for it.
  bool optional = false;
};

namespace detail {
class Commits;

template <class T>
concept JsonValue = std::is_constructible_v<nlohmann::json, T&> &&
                    requires(T& object, const nlohmann::json& state) { object = state.template get<T>(); };

// Returns nullptr for a type that cannot be tracked.
template <class T>
auto tracked_from(T& object) {
  if constexpr (requires { Tracked{&object}; }) {
    return Tracked{&object};
  } else if constexpr (requires { json_state_of(&object); }) {
    return Tracked{json_state_of(&object)};
  } else if constexpr (AnyModule<T>) {
    return Tracked{ModuleState([&object] { return state_of(object); })};
  } else if constexpr (Stateful<T>) {
    Tracked tracked{own_state_of(object)};
    if constexpr (requires { object.on_tracked(tracked); }) object.on_tracked(tracked);
    return tracked;
  } else if constexpr (JsonValue<T>) {
    return Tracked{JsonState{[&object] { return nlohmann::json(object); },
                             [&object](const nlohmann::json& state) { object = state.get<T>(); }}};
  } else if constexpr (requires { requires std::is_lvalue_reference_v<decltype(*object)>; }) {
    return tracked_from(*object);
  } else {
    return nullptr;
  }
}
}  // namespace detail

/// Every member but track() and resumed_from() is collective. A load that throws leaves the tracked objects as they
/// were on every rank: to that end it asks each for its state first.
class Checkpoint : detail::Joinable {
 public:
  explicit Checkpoint(CheckpointOptions options);

  /// Adds an object to what is saved and loaded; it must outlive this one. That is a module, also of TorchScript, an
  /// optimizer, a LibTorch scheduler, a tensor or a vector of them, a generator, anything with state() and
  /// load_state(), a value that converts to and from JSON, or a pointer to or wrapper of one of these.
  template <class T>
  Checkpoint& track(const std::string& name, T& object, const TrackOptions& options = {}) {
    constexpr bool is_known = !std::is_null_pointer_v<decltype(detail::tracked_from(object))>;
    static_assert(is_known,
                  "Checkpoint cannot track this type; it must not be const, and needs state() and load_state()");
    if constexpr (is_known) add(name, detail::tracked_from(object), options);
    return *this;
  }

  /// Writes a file and returns its path. Files of later steps, which a run that was wound back left, are renamed to
  /// end in ".superseded". Throws MismatchError, and writes nothing, if a model's replicas have drifted apart.
  std::filesystem::path save(std::int64_t step) const;
  /// save() that returns once the ranks have copied the state. If the writing fails, CheckpointError is thrown by
  /// wait(), by the next save or load in this group, or else by finalize().
  void save_async(std::int64_t step) const;
  /// Returns once the group's last save_async() is on disk.
  void wait() const;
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
  void add(const std::string& name, detail::Tracked object, const TrackOptions& options);
  std::optional<std::filesystem::path> write(detail::JoinCall call, std::int64_t step, double score = 0) const;

  detail::TrackedObjects missed_state(const Group& joining) override;
  std::vector<at::Tensor> trained_tensors() override;
  void stand_in(detail::JoinCall call, std::int64_t step) override;
  bool stands_in_for(detail::JoinCall call, const Group& joining) const override;

  CheckpointOptions options_;
  detail::TrackedObjects tracked_;
  std::shared_ptr<detail::Commits> commits_;
};

}  // namespace idist
#pragma GCC visibility pop
