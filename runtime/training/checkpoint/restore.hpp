// Putting state back into tracked objects, on all ranks or on none.
#pragma once

#include <deque>
#include <functional>
#include <idist/group.hpp>

#include "runtime/training/checkpoint/saved_state.hpp"

namespace idist::detail {

// Fills `target` with the rows from `target_first` on of a tensor that was saved.
struct Copy {
  std::string object;
  std::string key;
  at::Tensor stored;
  std::optional<std::int64_t> stored_first;  // if `stored` is a shard
  at::Tensor target;
  std::int64_t target_first = 0;
};

// Copies the rows that both have, and returns whether those are all of the target's.
bool copy_rows(const at::Tensor& target, std::int64_t target_first, const at::Tensor& source,
               std::int64_t source_first);

// Where the values of a SavedState's dense tensors are.
class TensorSource {
 public:
  virtual ~TensorSource() = default;
  // Collective.
  virtual void fetch(const std::vector<Copy>& copies) = 0;
  // Whether it can fetch rows of a sharded tensor that this rank did not save.
  virtual bool has_all_shards() const { return false; }
};

// What can fail goes first, and is undone if it does. What is written after that needs no second copy in memory.
class RestorePlan {
 public:
  using Action = std::function<void()>;
  using Write = std::function<void(std::vector<Copy>&)>;

  // The object that the next steps belong to.
  std::string object;

  void attempt(Action apply, Action undo) { attempts_.push_back({object, std::move(apply), std::move(undo)}); }
  // For optimizers, so that the rates which schedules set are the ones that stay.
  void attempt_first(Action apply, Action undo) { attempts_.push_front({object, std::move(apply), std::move(undo)}); }
  void write(Write write) { writes_.emplace_back(object, std::move(write)); }

  void run(TensorSource& source, const Group& group);

 private:
  struct Attempt {
    std::string object;
    Action apply, undo;
  };

  std::deque<Attempt> attempts_;
  std::vector<std::pair<std::string, Write>> writes_;
};

// Collective. Also sets this rank's `generators`. If it throws, as CheckpointError does on all ranks, they and all
// objects have the state that they had before.
void restore(const TrackedObjects& objects, const SavedState::Entries& entries,
             const std::vector<at::Tensor>& generators, TensorSource& source, const Group& group);

}  // namespace idist::detail
