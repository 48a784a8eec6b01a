// Counts, times and excerpts, as the report words them.
#pragma once

#include <string>
#include <string_view>

#include "launcher/diagnosis/quantities.hpp"
#include "launcher/report/event_log.hpp"

namespace idistrun::report {

using diagnosis::counted;

// Such as "12 ms", "3.5 s" or "6 d 3 h".
std::string duration_text(Seconds duration);

// `pattern` is strftime's.
std::string utc_text(Seconds time, const char* pattern);

std::string_view first_line(std::string_view text);

// At most `bytes` of it, cut between characters, and then an ellipsis.
std::string shortened(std::string_view text, std::size_t bytes);

}  // namespace idistrun::report
