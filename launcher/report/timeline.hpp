// The picture: a lane for the job and one for each node, placed in percent so that it fits any width.
#pragma once

#include "launcher/report/history.hpp"
#include "launcher/report/markup.hpp"

namespace idistrun::report {

// `anchor` starts the ids of the job's generations. Bars that nearly touch are joined, to stay near `bar_budget`.
Markup timeline(const History& job, std::string_view anchor, std::size_t bar_budget);

}  // namespace idistrun::report
