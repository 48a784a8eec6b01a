// The training loop.
#pragma once

#include "apps/examples/train/config.hpp"

namespace train {

enum class Outcome { finished, stopped };

// What every rank does. After SIGTERM or SIGUSR1 it saves and stops, and the next run goes on from there.
Outcome run(const Config& config);

}  // namespace train
