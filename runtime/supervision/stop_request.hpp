// What the rest of the library needs to know of the signals that stop_requested() has taken over.
#pragma once

#include <functional>

namespace idist::detail {

// Whether an exit with this status is no failure, but the stop that the ranks agreed on in stop_requested().
bool exits_on_request(int status);

// Whether a TERM has come that only stop_requested() keeps from ending the process, and the ranks have yet to agree.
bool has_unanswered_term();

// If set, stop_requested() calls it first, so that ranks which wait elsewhere can be brought to the same call.
[[gnu::visibility("default")]] std::function<void()>& before_stop_request();

}  // namespace idist::detail
