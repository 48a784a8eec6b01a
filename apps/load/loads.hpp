// The loads that idist-load puts on a server. Both check every answer, and throw if one is wrong.
#pragma once

#include <chrono>
#include <functional>
#include <istream>
#include <string>

#include "launcher/job/spec.hpp"

namespace idistrun::load {

using Clock = std::chrono::steady_clock;
using Report = std::function<void(const std::string& step, Clock::duration took)>;

// Plays other nodes of the job `spec`, whose coordinator is a launcher that runs already. `steps` has one a line.
void play_agents(const job::JobSpec& spec, std::istream& steps, const Report& report);

// Plays the ranks of one job at a TCPStore server on loopback. They stay connected until `input` ends.
void play_store_clients(int port, int count, std::istream& input, const Report& report);

}  // namespace idistrun::load
