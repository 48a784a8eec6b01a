// What the rest of the library needs to know of stop_requested().
#pragma once

namespace idist::detail {

// Whether an exit with this status is the stop that the ranks agreed on, and so one that they all make.
bool exits_on_request(int status);

}  // namespace idist::detail
