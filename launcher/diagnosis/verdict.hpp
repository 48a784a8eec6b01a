// Decides what the end of a generation means for the job, and words that.
#pragma once

#include "launcher/diagnosis/finding.hpp"
#include "rendezvous/protocol/judge.hpp"

namespace idistrun::diagnosis {

membership::Ruling decide(membership::Ending ending);

}  // namespace idistrun::diagnosis
