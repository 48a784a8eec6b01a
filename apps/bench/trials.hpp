// What idist-bench can time, all through the library's public API.
#pragma once

#include "apps/bench/trial.hpp"

namespace bench {

Ranks ranks_of_job();
Trial collective_trial(Operation operation, const Pattern& pattern, bool is_shared);

// One step of an MLP 784-512-512-10 on 64 samples a rank, under auto_model. Also returns the gradients' bytes.
std::pair<Trial, std::size_t> training_trial();

}  // namespace bench
