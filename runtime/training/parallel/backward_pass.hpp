// The backward pass that is under way in a group. It ends with the outermost of autograd's passes, also where layers
// are recomputed in passes within that one. Several models send in the order in which it reached them.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <unordered_set>
#include <vector>

#include "runtime/collectives/extension.hpp"

namespace torch::autograd {
struct Node;
}

namespace idist::detail {

class Reducer;

class BackwardPass final : public Attachment, public std::enable_shared_from_this<BackwardPass> {
 public:
  // Whether this process has called a differentiable collective.
  static inline std::atomic<bool> may_have_collectives;

  // Guards this and its reducers, since autograd has a thread for each device. These three need it held.
  std::mutex mutex;

  // Called inside autograd's pass. Returns whether `reducer` is new to this one.
  bool enter(Reducer& reducer);
  void leave(Reducer& reducer);
  // Sends the buckets that are full, and whose turn has come.
  void send_ready();

 private:
  void wait_for_end();
  void on_end(const std::shared_ptr<int>& running);

  std::vector<Reducer*> reducers_;
  std::unordered_set<int> tasks_;  // autograd's, whose ends are awaited
  // Only they hold this, so it has expired after a pass that threw, of which autograd tells nothing.
  std::weak_ptr<int> running_;
};

// Calls `callback` whenever the node has run.
void after_node(torch::autograd::Node& node, std::function<void()> callback);

}  // namespace idist::detail
