// How a worker says that it has stopped because a signal asked it to, and can go on in another run.
#pragma once

#include <string>

#include "runtime/base/signal_names.hpp"

namespace idist::stop_request {

// EX_TEMPFAIL. With no such signal before it, it is a failure like any other.
inline constexpr int exit_code = 75;

// The message in the worker's error file. The signal may have gone to another rank, and past every launcher.
inline std::string record(int signal) { return "stopped on request, after " + signal_name(signal); }

}  // namespace idist::stop_request
