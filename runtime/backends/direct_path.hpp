// For a backend that can run collectives on plain host memory, on the caller's thread and with no c10d::Work, which
// would take several times as long as a small exchange. Such a backend compares the members' calls itself, on this
// path and on c10d's, and throws Disagreement before it writes anything.
#pragma once

#include <c10/util/FunctionRef.h>

#include <functional>

#include "runtime/backends/c10d_fwd.hpp"
#include "runtime/backends/call.hpp"
#include "runtime/backends/message.hpp"
#include "runtime/backends/share.hpp"
#include "runtime/backends/waiting.hpp"

namespace idist::detail {

struct ReductionBuffers {
  const void* input;
  void* output;       // `input`, or other memory.
  std::size_t bytes;  // Of the output.
  c10::ScalarType dtype;
  Op op;
};

// Every call blocks. `root` is a position in the group, and `bytes` the size of one member's part.
class HostCollectives {
 public:
  virtual void barrier(const Call& call) = 0;
  virtual void all_reduce(const Call& call, const ReductionBuffers& own) = 0;
  virtual void reduce(const Call& call, const ReductionBuffers& own, int root) = 0;
  virtual void reduce_scatter(const Call& call, const ReductionBuffers& own) = 0;
  virtual void all_gather(const Call& call, const void* input, void* output, std::size_t bytes) = 0;
  virtual void broadcast(const Call& call, void* data, std::size_t bytes, int root) = 0;
  // gather, scatter and all_to_all. Both have an entry for each member, and no outgoing one overlaps an incoming one.
  // The two that a member has for itself are of one size.
  virtual void exchange(const Call& call, std::span<const Share> outgoing, std::span<const Share> incoming) = 0;

 protected:
  ~HostCollectives() = default;
};

// Collectives run in the order of asking, whichever method or path they come through.
class DirectPath {
 public:
  using Steps = c10::function_ref<void(HostCollectives&)>;
  using Start = c10::function_ref<WorkPointer(c10d::Backend&)>;

  // Whether it has this reduction for that dtype as it is.
  virtual bool reduces(c10::ScalarType dtype, Op op) const = 0;
  // Runs `steps` on this thread, and allocates nothing.
  virtual void run(WaitObserver& observer, Steps steps) = 0;
  // Runs `steps` later, on any thread.
  virtual WorkPointer post(std::function<void(HostCollectives&)> steps) = 0;
  // Calls `start` with a backend that compares `call`, in place of the little that c10d's arguments say of it.
  virtual WorkPointer start_as(const Call& call, Start start) = 0;

  // Messages do not wait for collectives. The first returns once the message is done, and the second keeps `tensors`
  // until then.
  virtual void transfer(WaitObserver& observer, Message& message) = 0;
  virtual WorkPointer post(const Message& message, const Tensors& tensors) = 0;

 protected:
  ~DirectPath() = default;
};

}  // namespace idist::detail
