// Publishes this rank's collectives and waits on its progress page, which the launcher reads. All of it is safe from
// any thread, and does nothing where there is no page. A group is known by the address of its communicator.
#pragma once

#include <span>

#include "runtime/supervision/call_history.hpp"

namespace idist::detail {

class Communicator;

// A context begins: the groups of the last one are forgotten.
void publish_new_context();
void publish_joined();
void publish_group(const Communicator* group, int number, std::span<const int> ranks);
void publish_call(const Communicator* group, const CallRecord& record);

// Shows the rank as waiting for as long as it lives. With no group, for the other ranks to initialize.
class PublishedWait {
 public:
  PublishedWait(const Communicator* group, const CallRecord& record);
  PublishedWait(const PublishedWait&) = delete;
  PublishedWait& operator=(const PublishedWait&) = delete;
  ~PublishedWait() { end(); }

  void end();

 private:
  int slot_ = -1;
};

}  // namespace idist::detail
