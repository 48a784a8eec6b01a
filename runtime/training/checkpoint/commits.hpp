// A Checkpoint's commits, which the launcher keeps in memory.
#pragma once

#include <idist/training/checkpoint.hpp>

#include "runtime/training/checkpoint/keeper.hpp"

namespace idist::detail {

class Commits {
 public:
  explicit Commits(const CheckpointOptions& options);

  bool are_kept() { return keeper() != nullptr; }
  void commit(const TrackedObjects& objects, std::int64_t step);
  // Nothing if the job has made no commit. Its status may be "lost".
  std::optional<Keeper::Facts> last();
  // Of what last() has found.
  void restore(const TrackedObjects& objects, bool restores_generators);

  std::string resumed_from;

 private:
  Keeper* keeper();
  bool hand_over(const TrackedObjects& objects, std::int64_t step);

  std::string key_;
  std::optional<std::unique_ptr<Keeper>> keeper_;
  bool shares_ = true;
  bool has_warned_ = false;
};

}  // namespace idist::detail
