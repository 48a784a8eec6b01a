// Majorities of a charter's council, and of its former one.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "rendezvous/protocol/messages.hpp"

namespace idistrun::membership {

inline constexpr std::size_t council_limit = 5;

// The highest value that a majority of each council has reached. For truth values: whether both majorities agree.
template <class Of>
auto by_majority(const Charter& charter, Of value_of) {
  const auto in = [&](const std::vector<Contact>& council) {
    std::vector<decltype(value_of(NodeId()))> values;
    values.reserve(council.size());
    for (const Contact& each : council) values.push_back(value_of(each.id));
    std::sort(values.begin(), values.end(), std::greater());
    return static_cast<typename decltype(values)::value_type>(values.at(values.size() / 2));
  };
  return charter.former.empty() ? in(charter.council) : std::min(in(charter.council), in(charter.former));
}

inline bool sits_on(const std::vector<Contact>& council, const NodeId& id) {
  return std::ranges::any_of(council, [&](const Contact& each) { return each.id == id; });
}

inline bool has_a_vote(const Charter& charter, const NodeId& id) {
  return sits_on(charter.council, id) || sits_on(charter.former, id);
}

// A node without a vote never becomes coordinator on this charter, so it is spared the witnesses, which are most of it.
inline Charter charter_for(const NodeId& id, const Charter& charter) {
  if (has_a_vote(charter, id)) return charter;
  return {
      charter.job,     charter.epoch, charter.index, charter.holder, {.serves_store = charter.standing.serves_store},
      charter.council, charter.former};
}

}  // namespace idistrun::membership
