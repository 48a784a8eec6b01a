// What a worker and its launcher tell each other while the job runs.
#pragma once

#pragma GCC visibility push(default)
namespace idist {

// Collective. Turns true on all ranks at the same call, once any of them has had SIGTERM or SIGUSR1, and stays true.
// From the first call on, those signals no longer end the process.
bool stop_requested();

// Tells the launcher that long local work is progress, so that the ranks which wait for this one are no hang.
// Cheap, and safe from any thread. Does nothing under other launchers.
void heartbeat();

}  // namespace idist
#pragma GCC visibility pop
