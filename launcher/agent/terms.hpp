// Translates between the job's terms and the rendezvous's, which do not know each other.
#pragma once

#include "launcher/job/worker.hpp"
#include "rendezvous/net/uplink.hpp"

namespace idistrun::agent {

net::Meeting meeting(const job::JobSpec& spec);
membership::Member::Config member_config(const job::JobSpec& spec, membership::Time began);
net::Hub::Config hub_config(const job::JobSpec& spec, membership::Time began);
job::Seat seat(const job::JobSpec& spec, const membership::Start& start, const net::Directions& directions);

// Notices about this node's options that have no effect in the job that it has joined.
std::vector<std::string> overruled_options(const job::JobSpec& spec, const membership::Start& start);

}  // namespace idistrun::agent
