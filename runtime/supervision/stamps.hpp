// Writes this rank's collectives and waits into its progress page. All of it is safe from any thread, and does nothing
// where there is no page. A group is known by the address of its communicator.
#pragma once

#include <span>

#include "runtime/supervision/call_history.hpp"

namespace idist::detail {

class Communicator;

// A context begins: the groups of the last one are forgotten.
void stamp_new_context();
void stamp_joined();
void stamp_group(const Communicator* group, int number, std::span<const int> ranks);
void stamp_entry(const Communicator* group, const CallRecord& stamp);

// Shows the rank as waiting for as long as it lives. With no group, for the other ranks to initialize.
class StampedWait {
 public:
  StampedWait(const Communicator* group, const CallRecord& stamp);
  StampedWait(const StampedWait&) = delete;
  StampedWait& operator=(const StampedWait&) = delete;
  ~StampedWait() { end(); }

  void end();

 private:
  int slot_ = -1;
};

}  // namespace idist::detail
