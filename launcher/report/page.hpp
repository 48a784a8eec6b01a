// The page of --report: one file, with no script and nothing to fetch.
#pragma once

#include <string>

#include "launcher/report/event_log.hpp"

namespace idistrun::report {

// The newest job comes first. Throws BadLog if the log has no events.
std::string page(const EventLog& log);

}  // namespace idistrun::report
