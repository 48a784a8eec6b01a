// The loads that idist-load puts on a server. Both check every answer, and throw if one is wrong.
#pragma once

#include <chrono>
#include <string>

#include "launcher/job/spec.hpp"

namespace idistrun::load {

using Clock = std::chrono::steady_clock;

// Prints the line for a step that has just ended.
void report(const std::string& step, Clock::time_point began);

// Plays other nodes of the job `spec`, whose coordinator is a launcher that runs already. Stdin has a step a line.
void play_agents(const job::JobSpec& spec);

// Plays the ranks of one job at a TCPStore server on loopback. They stay connected until stdin ends.
void play_store_clients(int port, int count);

}  // namespace idistrun::load
