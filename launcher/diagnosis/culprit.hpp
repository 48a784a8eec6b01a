// Picks the one worker whose end explains the others'. It goes by the kind of evidence first, since a culprit can
// close its sockets and still exit after its victims.
#pragma once

#include <optional>
#include <vector>

#include "launcher/diagnosis/finding.hpp"
#include "rendezvous/protocol/judge.hpp"

namespace idistrun::diagnosis {

// With its host filled in. Its `alike` has the ranks of all nodes that failed with the same error.
std::optional<Finding> find_culprit(const membership::Ending& ending);

// The workers' own errors, each once, with their hosts and with `alike` of all nodes.
std::vector<Finding> distinct_errors(const membership::Ending& ending);

bool was_asked_to_pause(const membership::Ending& ending);

}  // namespace idistrun::diagnosis
