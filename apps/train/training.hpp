// The training loop.
#pragma once

#include "apps/train/config.hpp"

namespace train {

// What every rank does.
void run(const Config& config);

}  // namespace train
