// Sorts launchers into jobs. The run id alone cannot: it is often `none`, and a job that is started again keeps it.
#pragma once

#include <deque>
#include <vector>

#include "launcher/report/event_log.hpp"

namespace idistrun::report {

// Not empty, and in the order in which they first got workers.
using Launchers = std::vector<const LauncherRun*>;

// Oldest first. A launcher whose log was given twice counts once.
std::vector<Launchers> sort_into_jobs(const std::deque<LauncherRun>& launchers);

}  // namespace idistrun::report
