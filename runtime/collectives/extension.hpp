// What the training library needs of a group beyond the public calls.
#pragma once

#include <functional>
#include <idist/group.hpp>
#include <memory>
#include <typeindex>

#include "runtime/backends/purpose.hpp"

#pragma GCC visibility push(default)
namespace idist::detail {

// While it lives, this thread's calls carry the purpose, and may use library_tag.
class [[nodiscard]] PurposeScope {
 public:
  explicit PurposeScope(Purpose purpose);
  // Also collective: where the backend would not notice a member that makes another call, the members compare first.
  PurposeScope(Purpose purpose, const Group& group);
  PurposeScope(const PurposeScope&) = delete;
  PurposeScope& operator=(const PurposeScope&) = delete;
  ~PurposeScope();

 private:
  Purpose outer_;
};

// No message of the program has it.
inline constexpr int library_tag = (1 << 15) + 3;

// State that belongs to a group.
class Attachment {
 public:
  virtual ~Attachment() = default;
  // Called once all members have come to finalize(). `group` is the only handle that is sure to work then.
  virtual void conclude(const Group& /*group*/, bool /*may_use_devices*/) {}
};

std::shared_ptr<Attachment>& attachment_slot(const Group& group, std::type_index type);

template <class T>
std::shared_ptr<T> attached(const Group& group) {
  std::shared_ptr<Attachment>& slot = attachment_slot(group, typeid(T));
  if (!slot) slot = std::make_shared<T>();
  return std::static_pointer_cast<T>(slot);
}

// These are in context.cpp, which holds the job.
// Collective among the members: a group of the same ranks for a background thread, which no hang report shows.
Group side_group(const Group& group);
// If set, exit() calls it with the status before the job concludes, on a thread of its own.
std::function<void(int)>& before_exit();
// The size of the launcher's job if this process has never joined any, and otherwise 1.
int size_of_unjoined_job();

}  // namespace idist::detail
#pragma GCC visibility pop
