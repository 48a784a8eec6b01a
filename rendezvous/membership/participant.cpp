#include "rendezvous/membership/participant.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace idistrun::membership {
namespace {

// Calls `take` if the event is about a connection, and `owner` has that connection.
bool take_own(const Event& event, const auto& owner, const auto& take) {
  return std::visit(
      [&](const auto& each) {
        if constexpr (requires { each.connection; } && !std::is_same_v<decltype(each), const Found&>) {
          if (!owner || !owner->owns(each.connection)) return false;
          take(each);
          return true;
        }
        return false;
      },
      event);
}

}  // namespace

Participant::Participant(Config config, Time now)
    : context_(std::move(config), now),
      consensus_(context_.config.has_registry ? registry_consensus(context_) : raft_consensus(context_)),
      member_(context_, *consensus_, session_),
      watch_(context_, *consensus_),
      deadline_(now) {}

std::optional<Time> Participant::deadline() const {
  return deadline_ == never ? std::nullopt : std::optional(deadline_);
}

std::vector<Action> Participant::step(const Event& event, Time now) {
  if (is_retired_) return {};
  context_.now = now;
  if (deadline_ != never && now - deadline_ > context_.timing.pause()) context_.woke = now;

  if (!std::holds_alternative<WorkersGone>(event)) member_.mind_lease();
  route(event);
  advance_coordinator();
  advance_session();
  member_.tick();
  advance_search();
  advance_recruiter();
  advance_watch();

  if (member_.is_finished()) drop_session({.gone = true});
  if (coordinator_ && member_.is_finished() && (!coordinator_->is_finished() || coordinator_->is_done())) {
    step_down({.gone = true});
  }
  if (member_.is_finished() && !coordinator_) {
    is_retired_ = true;
    watch_.end(member_.goodbye());
    context_.actions.emplace_back(Retire{});
  }
  deadline_ = std::min({member_.deadline(), watch_.deadline(), session_ ? session_->deadline() : never,
                        election_ ? election_->deadline() : never, coordinator_ ? coordinator_->deadline() : never,
                        recruiter_ ? recruiter_->deadline() : never});
  return std::exchange(context_.actions, {});
}

void Participant::route(const Event& event) {
  if (std::holds_alternative<Exchanged>(event)) consensus_->note_exchange();
  const auto* received = std::get_if<Received>(&event);
  if (const auto* merging = received ? std::get_if<Merge>(&received->message) : nullptr;
      merging && consensus_->is_of(merging->job)) {
    return merge(*merging);
  }
  if (take_own(event, &watch_, [this](const auto& each) { watch_.on(each); })) return;
  if (take_for_session(event) || take_for_recruiter(event)) return;
  if ((coordinator_ && coordinator_->take(event)) || (election_ && election_->take(event))) return;
  if (const auto* searching = std::get_if<StillSearching>(&event); searching && is_searching_) {
    member_.set_status(searching->status);
  }
  std::visit(
      [this](const auto& each) {
        if constexpr (requires { this->on(each); }) {
          on(each);
        } else if constexpr (requires { member_.on(each); }) {
          if (!member_.is_finished()) member_.on(each);
        }
      },
      event);
}

bool Participant::take_for_session(const Event& event) {
  const auto* received = std::get_if<Received>(&event);
  const auto* redirect = received ? std::get_if<Redirect>(&received->message) : nullptr;
  if (redirect && session_ && session_->owns(received->connection) && !session_->is_welcome()) {
    Contact contact = redirect->coordinator;
    if (contact.address.empty()) contact.address = received->route.address;
    follow(contact);
    return true;
  }
  return take_own(event, session_, [this](const auto& each) { session_->on(each); });
}

bool Participant::take_for_recruiter(const Event& event) {
  return take_own(event, recruiter_, [this]<class Kind>(const Kind& each) {
    if constexpr (std::is_same_v<Kind, Answered>) {
      if (const auto own = own_invite()) context_.send(each.connection, *own);
    } else {
      recruiter_->finish(each.connection);
      if constexpr (std::is_same_v<Kind, Received>) {
        if (const auto* invite = std::get_if<Invite>(&each.message)) weigh(*invite, each.route);
      } else if constexpr (std::is_same_v<Kind, Closed>) {
        if (each.kind == Closed::Kind::mismatch) note_mismatch(each.how);
      } else if (each.is_mismatch) {
        note_mismatch(each.objection);
      }
    }
  });
}

// Each owner of a listed endpoint would else gather the job for itself.
void Participant::note_mismatch(const std::string& how) {
  if (!coordinator_ || coordinator_->has_begun()) return;
  member_.end_with(node_failure(Finish::Kind::stated, "refused by another node of --rdzv-endpoint: " + how));
}

void Participant::on(const Listening& event) {
  context_.job_port = event.port;
  own_endpoint_ = event.endpoint == unstated ? own_endpoint_ : event.endpoint;
  if (std::exchange(is_searching_, false) && member_.wants_coordinator()) take_office(std::nullopt);
}

void Participant::on(const Found& event) {
  is_searching_ = false;
  // Its first guess at the port may have been wrong.
  if (context_.config.endpoints.size() == 1) context_.config.endpoints[0].port = event.route.port;
  session_.emplace(context_, *consensus_, event, [this] { return member_.hello(); });
}

// The first message on a connection that another agent has opened.
void Participant::on(const Received& event) {
  const Message& message = event.message;
  if (const auto* watch = std::get_if<Watch>(&message)) return watch_.accept(event.connection, *watch, event.route);
  if (const auto* hello = std::get_if<Hello>(&message)) {
    if (coordinator_) return coordinator_->admit(event.connection, *hello, event.route);
    if (is_welcome_ && hello->job.empty())
      context_.send(event.connection, Redirect{session_->coordinator_for_others()});
  } else if (const auto* resume = std::get_if<Resume>(&message)) {
    if (coordinator_) return coordinator_->resume(event.connection, *resume);
    context_.send(event.connection, Dismissed{});
  } else if (const auto* request = std::get_if<VoteRequest>(&message)) {
    answer(event, *request);
  } else if (const auto* invite = std::get_if<Invite>(&message)) {
    if (const auto own = own_invite()) context_.send(event.connection, *own);
    weigh(*invite, event.route);
  }
  context_.hang_up(event.connection);
}

void Participant::answer(const Received& event, const VoteRequest& request) {
  if (merged_.contains(request.job)) return context_.send(event.connection, merged_.at(request.job));
  if (!consensus_->is_of(request.job)) return;
  if (coordinator_ || is_welcome_) {
    context_.send(event.connection,
                  Redirect{coordinator_ ? own_invite()->coordinator : session_->coordinator_for_others()});
  } else if (const auto response = election_ ? election_->vote(request) : std::nullopt) {
    context_.send(event.connection, *response);
  }
}

void Participant::advance_coordinator() {
  if (!coordinator_) return context_.deaths.clear();
  coordinator_->advance();
  if (const auto lapse = coordinator_->lapse()) {
    const bool was_welcome = is_welcome_;
    const Time lease_start = session_ ? session_->lease_start() : context_.now;
    step_down({.gone = false});
    drop_session({.gone = false});
    if (was_welcome) member_.lose_coordinator(context_.config.hello.host, *lapse, lease_start, /*was_self=*/true);
  }
}

void Participant::advance_session() {
  if (!session_) return;
  session_->tick();
  if (session_->is_welcome() && !std::exchange(is_welcome_, true)) {
    election_.reset();
    member_.note_welcome();
    if (!session_->is_local()) context_.assign(Joined{context_.config.hello.host, context_.config.hello.workers});
  }
  for (const Message& message : session_->take_messages()) {
    // The coordinator keeps its own.
    if (const auto* cluster_state = std::get_if<ClusterState>(&message); cluster_state && !session_->is_local()) {
      if (consensus_->adopt(*cluster_state)) session_->send(Acknowledge{cluster_state->index});
    }
    member_.hear(message);
  }
  if (!session_->loss()) return;

  const ClientSession::Loss loss = *session_->loss();
  const Contact coordinator = session_->coordinator();
  const Time lease_start = session_->lease_start();
  const bool was_welcome = is_welcome_, was_self = session_->is_local();
  if (coordinator_ && !coordinator_->is_finished()) step_down({.gone = false});
  drop_session({.gone = false});
  if (loss.is_refusal && election_) election_->note_refusal(coordinator.id);
  if (was_welcome) {
    member_.lose_coordinator(coordinator.host, loss.how, lease_start, was_self);
  } else if (loss.is_mismatch && !member_.has_begun() && !coordinator.id.empty()) {
    member_.end_with(
        node_failure(Finish::Kind::stated, fmt::format("refused by {}: {}", coordinator.host, loss.how.error)));
  }
}

void Participant::advance_watch() {
  if (!context_.is_elastic()) return;
  watch_.tick();
  if (!is_welcome_) return;
  watch_.watch(session_->coordinator());
  if (!consensus_->cluster_state() || !member_.has_begun()) return;
  for (const Contact& each : consensus_->cluster_state()->voters) watch_.watch(each);
}

void Participant::advance_search() {
  if (!member_.wants_coordinator()) return election_.reset();
  if (coordinator_ || is_welcome_) return;
  if (!election_) election_ = consensus_->elect(member_.job_state(), member_.lease_start());
  if (!election_) {
    if (!session_ && !std::exchange(is_searching_, true)) context_.actions.emplace_back(Search{});
    return;
  }
  election_->tick();
  member_.set_status(election_->status);
  if (const auto victory = election_->won) return take_office(victory);
  if (const auto lead = std::exchange(election_->lead, std::nullopt);
      lead && (!session_ || session_->coordinator().id != lead->id)) {
    follow(*lead);
  }
  if (const auto dead_end = election_->dead_end) {
    election_.reset();
    drop_session({.gone = false});
    member_.give_up(*dead_end);
  }
}

void Participant::follow(const Contact& coordinator) {
  drop_session({.gone = false});
  session_.emplace(context_, *consensus_, coordinator, [this] { return member_.hello(); });
}

void Participant::take_office(const std::optional<ElectionResult>& victory) {
  election_.reset();
  if (victory && consensus_->meets_at_endpoints() && victory->cluster_state.job_state.serves_store &&
      context_.job_port == 0) {
    context_.actions.emplace_back(TakePort{});
  }
  coordinator_.emplace(context_, *consensus_, victory);
  follow({context_.id(), context_.config.hello.host});
  advance_coordinator();
}

void Participant::step_down(const Goodbye& goodbye) {
  recruiter_.reset();
  coordinator_->end(goodbye);
  coordinator_.reset();
  consensus_->note_contact();
}

void Participant::drop_session(const Goodbye& goodbye) {
  if (session_) session_->end(goodbye);
  session_.reset();
  is_welcome_ = false;
}

}  // namespace idistrun::membership
