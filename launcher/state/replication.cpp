// The part of Replication that agrees on commits. replication_links.cpp has its connections.
#include "launcher/state/replication.hpp"

#include <fmt/format.h>

#include "launcher/machine/this_machine.hpp"

namespace idistrun::state {

Replication::Replication(const boost::asio::any_io_executor& executor, Holdings& holdings, Settings settings)
    : executor_(executor),
      holdings_(holdings),
      settings_(std::move(settings)),
      changed_(executor, boost::asio::steady_timer::time_point::max()),
      alarm_(executor, [this] { call_again(); }),
      acceptor_(executor) {}

void Replication::close() {
  is_closed_ = true;
  fail("the generation is over");
  alarm_.set(std::nullopt);
  acceptor_.close();
  for (const auto& each : links_) {
    if (const auto link = each.lock()) link->close();
  }
  members_.clear();
}

void Replication::hear(const membership::Note& note) {
  if (is_closed_) return;
  if (std::holds_alternative<membership::StateRequest>(note.body)) join();
  const auto* call = std::get_if<membership::StateCall>(&note.body);
  if (!call || !token_.empty()) return;
  has_joined_ = true;
  token_ = call->token;
  start(follow_arbiter({call->address, call->port}), "node 0");
}

void Replication::join() {
  if (is_closed_ || std::exchange(has_joined_, true)) return;
  if (assignment().node_rank == 0) {
    const auto now = std::chrono::system_clock::now().time_since_epoch();
    arbiter_.emplace(assignment().node_count, now / std::chrono::microseconds(1));
    token_ = machine::random_digits(32);
    try {
      if (assignment().node_count > 1) listen();
    } catch (const std::exception& error) {
      return fail(fmt::format("node 0 cannot open a port: {}", error.what()));
    }
    tell_arbiter(Inventory{0, address_, holdings_.inventory(), settings_.is_newcomer});
    if (exited_rank_) note_exit(*exited_rank_);
  }
  call_again();
}

// A note can be lost.
void Replication::call_again() {
  if (plan_ || failure_ || (!arbiter_ && !token_.empty())) return;
  alarm_.set(net::Alarm::Time::clock::now() + std::chrono::seconds(1));
  settings_.send(arbiter_ ? membership::Note{.body = membership::StateCall{address_.host, address_.port, token_}}
                          : membership::Note{0, membership::StateRequest{}});
}

// The other ranks may yet go on from a commit, so this concerns only those that make one.
void Replication::note_exit(int rank) {
  exited_rank_ = rank;
  if (!is_closed_ && (arbiter_ || to_arbiter_)) tell_arbiter(Gone{fmt::format("rank {}", rank)});
}

void Replication::tell_arbiter(const Message& message) {
  if (to_arbiter_) return to_arbiter_->send(message);
  const std::optional<Message> decision = arbiter_ ? arbiter_->hear(message) : std::nullopt;
  if (!decision) return;
  for (const auto& member : members_) member->send(*decision);
  obey(*decision);
}

void Replication::obey(const Message& message) {
  if (const auto* plan = std::get_if<Plan>(&message)) {
    holdings_.adopt(plan_.emplace(*plan));
    settings_.planned(*plan);
    if (assignment().node_count > 1) start(copy_to_next_node(), "the next node");
    for (const Choice& choice : plan->choices) {
      if (assignment().node_count > 1 && !choice.is_lost && !choice.is_from_disk)
        start(replace_copies(choice.commit), "");
    }
  } else if (const auto* verdict = std::get_if<Verdict>(&message)) {
    const Vote& votes = verdict->votes;
    holdings_.conclude(votes.name, !votes.differs && votes.error.empty());
    rounds_[votes.name] = {.last_verdict = votes};
  } else if (const auto* gone = std::get_if<Gone>(&message)) {
    gone_ = gone->who;
    for (const auto& [name, _] : rounds_) holdings_.next(name).is_undecided = false;
  }
  notify();
}

void Replication::fail(const std::string& reason) {
  if (!failure_) failure_ = reason;
  notify();
}

Task<> Replication::wait_until(std::function<bool()> condition) {
  while (is_closed_ || !condition()) {
    if (failure_) throw RankLost(*failure_);
    boost::system::error_code ignored;
    co_await changed_.async_wait(net::into(ignored));
  }
}

Task<const Plan*> Replication::plan() {
  join();
  co_await wait_until([this] { return plan_.has_value(); });
  co_return &plan_.value();
}

Task<Part> Replication::read(std::string name, std::int64_t part) {
  // Another of our ranks may want the same part.
  const std::pair wanted(name, part);
  co_await wait_until([this, &wanted] { return !fetching_.contains(wanted); });
  const Commit* commit = holdings_.counted(name);
  if (!commit) throw std::runtime_error("there is no commit to read");
  const CommitFacts facts = commit->facts;
  if (commit->parts.contains(part)) co_return co_await held_part(facts, part);
  fetching_.insert(wanted);
  const auto done = [this, &wanted](void* /*none*/) {
    fetching_.erase(wanted);
    notify();
  };
  const std::shared_ptr<void> fetching(nullptr, done);
  const Part fetched = co_await fetch(facts, part);
  if (Commit* still = holdings_.counted(name); still && still->facts.id == facts.id) still->parts[part] = fetched;
  co_return fetched;
}

// Another node may be lost before the next commit. The parts of ranks that the job no longer has are dealt out too.
Task<> Replication::replace_copies(CommitFacts commit) {
  const job::RankAssignment& place = assignment();
  const int before = place.node_sizes.at((place.node_rank + place.node_count - 1) % place.node_count);
  if (commit.has_shared_part) co_await read(commit.name, shared_part);
  for (int offset = place.node_sizes.at(place.node_rank) - 1; offset >= -before; --offset) {
    const int rank = (place.first_rank + offset + place.world_size) % place.world_size;
    for (std::int64_t part = rank % commit.world_size; part < commit.world_size; part += place.world_size)
      co_await read(commit.name, part);
  }
}

Task<Vote> Replication::commit(std::string name, Made made) {
  const bool has_next_node = assignment().node_count > 1;
  co_await wait_until([&] { return !has_next_node || to_next_node_; });
  Commit& next = holdings_.next(name);
  Round& round = rounds_[name];
  if (!round.ranks.insert(made.rank).second) throw std::runtime_error("this rank is making that commit already");
  const std::int64_t number = next.facts.id.number;
  const Commit* last = holdings_.counted(name);
  next.facts = {name,
                next.facts.id,
                made.step,
                assignment().world_size,
                made.shared_size > 0,
                last ? last->facts.origin : next.facts.id.epoch};
  if (made.error.empty()) {
    holdings_.next_part(name, made.rank, made.own_size).size = made.own_size;
    if (made.shared_size > 0) holdings_.next_part(name, shared_part, made.shared_size).size = made.shared_size;
  }
  if (made.error.empty() && has_next_node) {
    ++round.unstored;
    to_next_node_->send(Put{next.facts, made.rank, made.own_size}, next.parts.at(made.rank));
  }
  add_vote(round.sum, {name, number, made.fingerprint, false, made.error});
  vote_if_ready(name);
  const auto is_decided = [&] { return round.last_verdict && round.last_verdict->number == number; };
  co_await wait_until([&] { return is_decided() || gone_; });
  if (!is_decided()) throw RankLost(gone_.value_or("a rank") + " has ended");
  co_return round.last_verdict.value();
}

void Replication::vote_if_ready(const std::string& name) {
  const Round& round = rounds_[name];
  const int workers = assignment().node_sizes.at(assignment().node_rank);
  if (!round.sum || std::ssize(round.ranks) != workers || round.unstored != 0) return;
  holdings_.next(name).is_undecided = !arbiter_ && !gone_;
  // By value, since the verdict replaces the round.
  tell_arbiter(Vote(*round.sum));
}

}  // namespace idistrun::state
