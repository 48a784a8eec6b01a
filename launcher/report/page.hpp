// The page of --report: one file, with no script and nothing to fetch.
#pragma once

#include <functional>
#include <string>

#include "launcher/report/history.hpp"
#include "launcher/report/markup.hpp"

namespace idistrun::report {

// The newest job comes first. Throws UsageError if the log has no events.
std::string page(const EventLog& log);

// The parts of a job's section. `anchor` starts the ids of its generations.

// Bars that nearly touch are joined, to stay near `bar_budget`.
Markup timeline(const History& job, std::string_view anchor, std::size_t bar_budget);

// A long one scrolls, and a very long one loses its middle.
Markup table(const Markup& headings, std::size_t count, const std::function<Markup(std::size_t)>& row);

// Each has its heading. One that would be empty is left out.
Markup loss_table(const History& job);
Markup generation_table(const History& job, std::string_view anchor);
Markup progress_table(const History& job);
Markup node_table(const History& job);
Markup message_table(const History& job, std::string_view anchor);

}  // namespace idistrun::report
