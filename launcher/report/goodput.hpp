// How much of a job's work has counted, by the steps that its ranks have told.
#pragma once

#include <cstdint>
#include <optional>

#include "launcher/report/history.hpp"

namespace idistrun::report {

struct Goodput {
  std::int64_t steps = 0;   // that were done, each as often as it was
  std::int64_t redone = 0;  // those of them that had been done before
  Seconds useful{};         // spent on steps that no later generation went back on
};

// Nothing if no steps were told, or if they start over within a generation.
std::optional<Goodput> goodput_of(const History& job);

}  // namespace idistrun::report
