// The state of a whole job at one moment. Hang reports and --status are made from it.
#pragma once

#include <vector>

#include "rendezvous/protocol/rank_state.hpp"

namespace idistrun::diagnosis {

using membership::Condition, membership::GroupProgress, membership::Heartbeat, membership::RankState,
    membership::SelfReport, membership::StackFrame, membership::Wait;

using Snapshot = std::vector<RankState>;  // by rank

}  // namespace idistrun::diagnosis
