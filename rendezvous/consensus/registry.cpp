// The coordinator is whoever holds the registry's entry, which it rewrites at each beat with a compare-and-swap. The
// voter set has no vote here, and only keeps watch.
#include <algorithm>

#include "rendezvous/consensus/consensus.hpp"

namespace idistrun::membership {
namespace {

class RegistryLeadership final : public Leadership {
 public:
  RegistryLeadership(Context& context, LocalState& local, const ElectionResult& victory)
      : Leadership(context, local, victory), confirmed_(victory.confirmed), version_(victory.version) {
    step();
  }

  void on(const Exchanged& event) override {
    if (!writing_since_) return;
    const Time sent = *std::exchange(writing_since_, std::nullopt);
    if (!event.error.empty()) {
      if (!std::exchange(has_warned_, true)) context_.warn(event.error);
      next_write_ = context_.now + context_.timing.beat();
      return;
    }
    has_warned_ = false;
    const auto& entry = event.cluster_state;
    if (!entry || entry->leader.id != context_.id() || entry->term != cluster_state().term) {
      next_write_ = never;
      lapse_ = {Disconnect::Kind::replaced_in_registry};
      return;
    }
    // If not replaced, a write that seemed to have failed has landed after all.
    version_ = event.version;
    recorded_index_ = entry->index;
    if (event.replaced) confirmed_ = sent;
    if (!event.replaced) next_write_ = context_.now;
    advance();
  }

  void tick() override {
    if (!local_.is_exchanging && context_.now >= next_write_) {
      local_.is_exchanging = true;
      writing_since_ = context_.now;
      next_write_ = context_.now + context_.timing.beat();
      context_.actions.emplace_back(Exchange{version_, cluster_state()});
    }
    if (context_.now >= lease_end()) lapse_ = {Disconnect::Kind::registry_unreachable};
  }

  Time deadline() const override { return std::min(lease_end(), local_.is_exchanging ? never : next_write_); }
  bool outlives_job() const override { return true; }

 private:
  Time lease_end() const { return lapse_ ? never : context_.lease_end(confirmed_); }
  bool is_committed() const override { return recorded_index_ == cluster_state().index; }
  Time confirmed() const override { return confirmed_; }

  void step() override {
    issue(job_state_, voters_);
    next_write_ = context_.now;
  }

  Time confirmed_;
  std::int64_t version_;
  int recorded_index_ = unstated;
  std::optional<Time> writing_since_;
  Time next_write_;
  bool has_warned_ = false;
};

class RegistryConsensus final : public Consensus {
 public:
  using Consensus::Consensus;

  std::unique_ptr<Election> elect(std::optional<JobState> job_state, Time lease_start) override {
    return elect_by_registry(context_, local_, std::move(job_state), lease_start);
  }
  std::unique_ptr<Leadership> lead(const ElectionResult& victory) override {
    return std::make_unique<RegistryLeadership>(context_, local_, victory);
  }
  bool meets_at_endpoints() const override { return false; }
  bool is_voter() const override { return false; }
  bool is_outdated(int /*term*/) const override { return false; }
  Duration succession_time() const override { return 2 * call_timeout + context_.timing.lease(); }
};

}  // namespace

std::unique_ptr<Consensus> registry_consensus(Context& context) { return std::make_unique<RegistryConsensus>(context); }

}  // namespace idistrun::membership
