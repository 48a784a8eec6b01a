// The tables under a job's timeline.
#pragma once

#include <functional>

#include "launcher/report/history.hpp"
#include "launcher/report/markup.hpp"

namespace idistrun::report {

// A long one scrolls, and a very long one loses its middle.
Markup table(const Markup& headings, std::size_t count, const std::function<Markup(std::size_t)>& row);

// Each has its heading. One that would be empty is left out.
Markup loss_table(const History& job);
Markup generation_table(const History& job, std::string_view anchor);
Markup node_table(const History& job);
Markup message_table(const History& job, std::string_view anchor);

}  // namespace idistrun::report
