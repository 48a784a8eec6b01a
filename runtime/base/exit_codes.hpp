// The launcher's own exit codes. Any other is a worker's, or 128 plus the signal that ended one.
#pragma once

namespace idist::exit_codes {

inline constexpr int usage = 2;
inline constexpr int time_limit = 124;
inline constexpr int launcher_failure = 125;
inline constexpr int cannot_run = 126;
inline constexpr int not_found = 127;

constexpr int of_signal(int signal) { return 128 + signal; }

}  // namespace idist::exit_codes
