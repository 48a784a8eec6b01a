#include "runtime/training/checkpoint/commits.hpp"

#include <cstdlib>

#include "runtime/base/variables.hpp"
#include "runtime/supervision/agent_link.hpp"
#include "runtime/supervision/warning.hpp"
#include "runtime/training/checkpoint/capture.hpp"
#include "runtime/training/checkpoint/commit_parts.hpp"
#include "runtime/training/replicas/replica.hpp"

namespace idist::detail {
namespace {

// One rank's part of the last commit.
struct CommittedPart {
  CommittedPart(Keeper& keeper, int rank, Mapping& shared) : own(keeper.read(rank)) {
    saved = read_parts(own.bytes(), [&] {
      if (!shared.data) shared = keeper.read(Keeper::shared_part);
      return shared.bytes();
    });
  }

  Mapping own;
  SavedState saved;
};

class CommittedTensors final : public TensorSource {
 public:
  explicit CommittedTensors(Keeper& keeper)
      : keeper_(keeper), part_(keeper, keeper.facts().rank % keeper.facts().world_size, shared_) {}

  const SavedState& saved() const { return part_.saved; }
  bool has_all_shards() const override { return true; }

  void fetch(const std::vector<Copy>& copies) override {
    std::map<std::pair<std::string, std::string>, const Copy*> incomplete;
    for (const Copy& copy : copies) {
      if (copy_rows(copy.target, copy.target_first, copy.stored, copy.stored_first.value_or(0))) continue;
      incomplete[{copy.object, split_shard_key(copy.key).value().first}] = &copy;
    }
    for (int rank = 0; !incomplete.empty() && rank < keeper_.facts().world_size; ++rank) {
      const CommittedPart other(keeper_, rank, shared_);
      for (const auto& [object, entry] : other.saved.entries) {
        for (const auto& [key, stored] : tensors_of(entry)) {
          const auto found = incomplete.find({object, key.substr(0, key.find('@'))});
          if (found == incomplete.end()) continue;
          copy_rows(found->second->target, found->second->target_first, stored, split_shard_key(key).value().second);
        }
      }
    }
  }

 private:
  Keeper& keeper_;
  Mapping shared_;
  CommittedPart part_;
};

}  // namespace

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
    if (shares_ && agent.facts().ranks > 1) replicas = replicated_parameters(Group());
    const SavedState saved = capture(objects, replicas);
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
  CommittedTensors source(*keeper());
  const SavedState& saved = source.saved();
  // Copies of one rank's generators would draw the same numbers.
  const bool has_generators = restores_generators && facts.rank < facts.world_size;
  detail::restore(objects, saved.entries, has_generators ? saved.random_states[0] : std::vector<at::Tensor>(), source,
                  Group());
}

}  // namespace idist::detail
