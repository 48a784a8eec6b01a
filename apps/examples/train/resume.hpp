// Where a run starts from.
#pragma once

#include "apps/examples/train/config.hpp"

namespace train {

// Whether --output holds checkpoints of this very run, which then goes on from the last: after a restart, and also
// when a queueing system starts the command again. Throws if they are another run's, unless --resume_from names
// one of them. Collective.
bool continues_own_run(const Config& config);

}  // namespace train
