// What a worker is told when it calls jax.distributed.initialize. hook/with_jax.py reads it, to the end of the stream.
#pragma once

#include <nlohmann/json.hpp>

#include "launcher/job/worker.hpp"
#include "runtime/base/loopback.hpp"

namespace idistrun::inspect {

inline nlohmann::json describe_for_jax(const job::JobSpec& spec, const job::RankAssignment& assignment,
                                       int local_rank) {
  const bool is_one_node = assignment.node_count == 1;
  return {{"rank", assignment.first_rank + local_rank},
          {"world_size", assignment.world_size},
          {"local_rank", local_rank},
          {"local_size", spec.workers},
          {"is_one_node", is_one_node},
          {"host", is_one_node ? std::string(idist::loopback_address) : assignment.master_addr},
          {"port", assignment.jax_port}};
}

}  // namespace idistrun::inspect
