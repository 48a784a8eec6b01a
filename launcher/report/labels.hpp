// How the timeline and the tables name the same things.
#pragma once

#include <string>

#include "launcher/report/history.hpp"
#include "launcher/report/markup.hpp"

namespace idistrun::report {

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
