#include "runtime/collectives/extension.hpp"

#include <algorithm>

#include "runtime/collectives/communicator.hpp"

namespace idist::detail {

PurposeScope::PurposeScope(Purpose purpose) : outer_(std::exchange(current_purpose, purpose)) {}

PurposeScope::PurposeScope(Purpose purpose, const Group& group) : PurposeScope(purpose) {
  Communicator& members = *Access::communicator(group);
  if (members.is_local() || members.direct()) return;
  // Hosts that met at every step could not run ahead of their devices. StallWatch finds a mismatch there.
  if (members.channels().device && (purpose == Purpose::Backward || purpose == Purpose::Step)) return;
  members.agree({.verb = Verb::Meet});
}

PurposeScope::~PurposeScope() { current_purpose = outer_; }

std::shared_ptr<Attachment>& attachment_slot(const Group& group, std::type_index type) {
  auto& all = Access::communicator(group)->attachments;
  const auto found = std::ranges::find(all, type, [](const auto& entry) { return entry.first; });
  return (found != all.end() ? *found : all.emplace_back(type, nullptr)).second;
}

}  // namespace idist::detail
