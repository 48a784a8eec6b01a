#include "runtime/training/checkpoint/commits.hpp"

#include <cstdlib>

#include "runtime/base/variables.hpp"
#include "runtime/supervision/agent_link.hpp"
#include "runtime/supervision/warning.hpp"
#include "runtime/training/checkpoint/commit_parts.hpp"

namespace idist::detail {

Commits::Commits(const CheckpointOptions& options) : key_((options.directory / options.prefix).lexically_normal()) {}

Keeper* Commits::keeper() {
  if (!keeper_) keeper_ = Keeper::connect(key_);
  return keeper_->get();
}

void Commits::commit(const TrackedObjects& objects, std::int64_t step) {
  note_step(step);
  if (!keeper()) {
    const char* is_kept = std::getenv(variables::keeps_state);
    if (is_kept && is_kept == std::string_view("1") && !std::exchange(has_warned_, true))
      warn("cannot reach idistrun, so commits are not kept; run it in the same container");
    return;
  }
  while (!hand_over(objects, step) && shares_) shares_ = false;
}

bool Commits::hand_over(const TrackedObjects& objects, std::int64_t step) {
  Keeper& agent = *keeper();
  std::optional<Draft> draft;
  std::uint32_t fingerprint = 0;
  try {
    std::unordered_set<const void*> replicas;
    if (shares_ && agent.facts().ranks > 1) replicas = replicated_parameters();
    const SavedState saved = capture_own(objects, replicas);
    draft.emplace(saved, replicas);
    draft->write_own(agent.reserve(false, draft->own_size()));
    if (draft->shared_size() > 0) {
      fingerprint = draft->write_share(agent.reserve(true, draft->shared_size()), agent.facts().local_rank,
                                       agent.facts().local_ranks);
    }
  } catch (const std::exception& error) {
    agent.refuse(step, error.what());
    throw;
  }
  return agent.commit(step, draft->own_size(), draft->shared_size(), fingerprint);
}

std::optional<Keeper::Facts> Commits::last() {
  if (!keeper()) return std::nullopt;
  keeper()->ask_for_facts();
  const Keeper::Facts& facts = keeper()->facts();
  // The launcher has warned of an unknown past. It is no error, since this program may make no commits at all.
  return facts.status == "found" || facts.status == "lost" ? std::optional(facts) : std::nullopt;
}

void Commits::restore(const TrackedObjects& objects, bool restores_generators) {
  const Keeper::Facts& facts = keeper()->facts();
  const Mapping own = keeper()->read(facts.rank % facts.world_size);
  Mapping shared;
  const SavedState saved = read_parts(own.bytes(), [&] {
    if (!shared.data) shared = keeper()->read(Keeper::shared_part);
    return shared.bytes();
  });
  // Copies of one rank's generators would draw the same numbers.
  const bool has_generators = restores_generators && facts.rank < facts.world_size;
  detail::restore(objects, saved, has_generators ? saved.random_states[0] : std::vector<at::Tensor>());
}

}  // namespace idist::detail
