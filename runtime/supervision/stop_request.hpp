// What the rest of the library needs to know of the signals that stop_requested() has taken over.
#pragma once

namespace idist::detail {

// Whether an exit with this status is no failure, but the stop that the ranks agreed on in stop_requested().
bool exits_on_request(int status);

// Whether a TERM has come that only stop_requested() keeps from ending the process, and the ranks have yet to agree.
bool has_unanswered_term();

}  // namespace idist::detail
