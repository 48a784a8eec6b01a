#include "runtime/training/checkpoint/commits.hpp"

#include "runtime/supervision/agent_link.hpp"
#include "runtime/training/checkpoint/commit_parts.hpp"

namespace idist::detail {

Commits::Commits(const CheckpointOptions& options) : key_((options.directory / options.prefix).lexically_normal()) {}

Keeper* Commits::keeper() {
  if (!keeper_) keeper_ = Keeper::connect(key_);
  return keeper_->get();
}

void Commits::commit(const TrackedObjects& objects, std::int64_t step) {
  note_step(step);
  if (!keeper()) return;
  ++count_;
  std::unordered_set<const void*> replicas = shares_ ? replicated_parameters() : std::unordered_set<const void*>();
  const SavedState saved = capture_own(objects, replicas);
  if (hand_over(step, saved, replicas)) return;
  shares_ = false;
  hand_over(step, saved, {});
}

bool Commits::hand_over(std::int64_t step, const SavedState& saved, const std::unordered_set<const void*>& replicas) {
  Keeper& agent = *keeper();
  const Draft draft(saved, replicas);
  try {
    draft.write_own(agent.reserve(false, draft.own_size()));
    if (draft.shared_size() > 0)
      draft.write_share(agent.reserve(true, draft.shared_size()), agent.facts().local_rank, agent.facts().local_ranks);
  } catch (const CheckpointError& error) {
    agent.refuse(step, error.what());
    throw;
  }
  return agent.commit(step, draft.own_size(), draft.shared_size(), draft.fingerprint(count_));
}

std::optional<Keeper::Facts> Commits::last() {
  if (!keeper()) return std::nullopt;
  keeper()->ask_for_facts();
  return keeper()->facts().status == "none" ? std::nullopt : std::optional(keeper()->facts());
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
