// Counts, times, excerpts, nodes and causes, as every part of the page words them.
#pragma once

#include <string>
#include <string_view>

#include "launcher/diagnosis/quantities.hpp"
#include "launcher/report/history.hpp"
#include "launcher/report/markup.hpp"

namespace idistrun::report {

using diagnosis::counted;

// Such as "12 ms", "3.5 s" or "6 d 3 h".
std::string duration_text(Seconds duration);

// `pattern` is strftime's.
std::string utc_text(Seconds time, const char* pattern);

std::string_view first_line(std::string_view text);

// At most `bytes` of it, cut between characters, and then an ellipsis.
std::string shortened(std::string_view text, std::size_t bytes);

// A short job is timed from its launch, and a longer one by the clock.
bool goes_by_clock(const History& job);
std::string moment_text(const History& job, Seconds time);

std::string node_name(const NodeHistory& node);

// The indexes of its nodes: as they joined, or of many, those with the most faults first.
std::vector<std::size_t> node_order(const History& job);

std::string_view cause_name(LoggedCause::Kind kind);
// The class that gives its mark a shape and a colour.
std::string_view cause_class(LoggedCause::Kind kind);
// The mark and the name.
Markup cause_label(LoggedCause::Kind kind);

}  // namespace idistrun::report
