// Picks the one root cause of a generation's end, and words it. It goes by the kind of evidence and not by clocks,
// since a culprit can close its sockets and still exit after its victims.
#pragma once

#include "launcher/diagnosis/finding.hpp"
#include "rendezvous/protocol/judge.hpp"

namespace idistrun::diagnosis {

// Among equal suspects, that of the earliest evidence is blamed.
membership::Ruling decide(membership::Ending ending);

}  // namespace idistrun::diagnosis
