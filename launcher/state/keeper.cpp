#include "launcher/state/keeper.hpp"

#include <fmt/format.h>

#include <boost/asio/post.hpp>
#include <boost/asio/read_until.hpp>
#include <nlohmann/json.hpp>

#include "launcher/state/folder.hpp"
#include "rendezvous/protocol/json.hpp"
#include "runtime/base/unix_socket.hpp"

namespace idistrun::state {
namespace {

using nlohmann::json;

constexpr std::size_t request_limit = std::size_t{16} << 10;
constexpr std::size_t state_limit = 256;

std::string program_of(const std::string& name) { return name.substr(0, name.find('#')); }

cli::Duration reminder_interval(const job::JobSpec& spec) {
  return std::min<cli::Duration>(std::chrono::seconds(1), spec.rendezvous.node_timeout / 4);
}

}  // namespace

Keeper::Keeper(boost::asio::any_io_executor executor, const job::JobSpec& spec, events::Journal& journal,
               std::function<void(membership::Note)> send)
    : executor_(std::move(executor)),
      spec_(spec),
      journal_(journal),
      send_(std::move(send)),
      reminder_(executor_, [this] { remind_of_writing(); }) {}

void Keeper::begin(const job::RankAssignment& assignment, const std::string& own_address) {
  if (generation_) generation_->close();
  unnamed_.clear();
  waiting_since_.clear();
  try {
    // Each time, since a node that has left may have written the only copy of a part.
    if (!spec_.state_folder.empty()) holdings_.set_stored(read_folder(spec_.state_folder));
    folder_error_.reset();
  } catch (const std::exception& error) {
    if (!holdings_.has_counted()) folder_error_ = error.what();
  }
  knows_history_ |= assignment.generation == 0 || holdings_.has_counted();
  generation_ = std::make_shared<Replication>(
      executor_, holdings_,
      Replication::Settings{assignment, own_address, spec_.rendezvous.local_address, !knows_history_, send_,
                            std::bind_front(&Keeper::announce, this)});
  // So that parts travel while the workers start.
  if (holdings_.has_counted()) generation_->join();
}

void Keeper::hear(const membership::Note& note) {
  if (generation_) generation_->hear(note);
}

void Keeper::note_exit(int rank) {
  if (generation_) generation_->note_exit(rank);
}

void Keeper::admit(int local_rank, Socket socket) {
  if (generation_)
    net::spawn(executor_, serve(std::make_shared<Client>(Client{std::move(socket), local_rank, generation_})));
}

std::optional<Keeper::Time> Keeper::waiting_since(int local_rank) const {
  return waiting_since_.contains(local_rank) ? std::optional(waiting_since_.at(local_rank)) : std::nullopt;
}

void Keeper::announce(const Plan& plan) {
  knows_history_ |= !plan.has_only_newcomers;
  if (generation_->assignment().node_rank != 0) return;
  for (const Choice& choice : plan.choices) {
    if (choice.other_step >= 0 && !std::exchange(has_named_other_, true)) {
      journal_.warn(fmt::format(
          "{} also holds step {} of a run that began separately, which stays there; this job goes on from step {}",
          spec_.state_folder, choice.other_step, choice.commit.step));
    }
    if (choice.lost_step < 0) continue;
    journal_.warn(fmt::format("the commit of step {} is no longer whole, so the job goes back to that of step {}",
                              choice.lost_step, choice.commit.step));
  }
  if (plan.choices.empty() && plan.has_only_newcomers)
    journal_.warn("none of these nodes has run this job before, so any state that it had committed is lost");
}

Task<> Keeper::serve(std::shared_ptr<Client> client) {
  for (std::string received;;) {
    boost::system::error_code error;
    const std::size_t size = co_await boost::asio::async_read_until(
        client->socket, boost::asio::dynamic_buffer(received, request_limit), '\n', net::into(error));
    if (error || client->generation != generation_) co_return;
    json reply;
    try {
      const json request = json::parse(std::string_view(received).substr(0, size));
      reply = co_await answer(*client, request);
    } catch (const RankLost& loss) {
      reply = {{"error", loss.what()}, {"rank_lost", true}};
    } catch (const std::exception& failure) {
      reply = {{"error", failure.what()}};
    }
    if (client->generation == generation_) waiting_since_.erase(client->local_rank);
    received.erase(0, size);
    const auto buffer = std::exchange(client->attached, nullptr);
    idist::unix_socket::send(client->socket.native_handle(), membership::wire::json_text(reply) + "\n",
                             buffer ? std::vector{buffer->descriptor()} : std::vector<int>());
  }
}

Task<json> Keeper::answer(Client& client, const json& request) {
  const std::string verb = request.at("do");
  if (verb == "open") co_return co_await open(client, request);
  if (client.name.empty()) throw std::runtime_error("no state is open");
  if (names_.size() == state_limit && !names_.contains(client.name))
    throw std::runtime_error(
        fmt::format("a job can keep {} states; make one, and commit to it again and again", state_limit));
  names_.insert(client.name);
  co_await client.generation->plan();
  if (verb == "commit") co_return co_await commit(client, request);
  json reply;
  if (verb == "read") {
    const Part part = co_await client.generation->read(client.name, request.at("part"));
    client.attached = part.buffer;
    reply["size"] = part.size;
  } else {
    const int rank = client.generation->assignment().first_rank + client.local_rank;
    client.attached =
        holdings_.next_part(client.name, request.at("shared") ? shared_part : rank, request.at("size")).buffer;
    reply = {{"buffer", client.attached->id()}, {"capacity", client.attached->capacity()}};
  }
  co_return reply;
}

Task<json> Keeper::open(Client& client, const json& request) {
  const job::RankAssignment& place = client.generation->assignment();
  json reply{{"status", "none"},
             {"rank", place.first_rank + client.local_rank},
             {"ranks", place.world_size},
             {"local_rank", client.local_rank},
             {"local_ranks", spec_.workers}};
  if (!job::keeps_state(spec_, place)) {
    reply["status"] = "off";
    co_return reply;
  }
  if (folder_error_) throw std::runtime_error(*folder_error_);
  const std::string program = program_of(request.at("program"));
  if (!request.contains("key")) claim_unnamed(client.local_rank, program);
  const std::string name = program + "#" + request.value("key", "");
  if (!has_opened_) check_folder(name);
  client.name = name;
  has_opened_ = true;
  // A program that only asks need not wait for the other nodes to say that they have nothing.
  if (place.generation == 0 && spec_.state_folder.empty() && !holdings_.counted(name)) co_return reply;
  const Plan& plan = *co_await client.generation->plan();
  const Commit* commit = holdings_.counted(name);
  if (plan.has_only_newcomers && !holdings_.has_counted()) reply["status"] = "unknown";
  if (!commit) co_return reply;
  const auto choice = std::ranges::find_if(
      plan.choices, [&](const Choice& each) { return each.commit.name == name && each.commit.id == commit->facts.id; });
  reply["status"] = choice != plan.choices.end() && choice->is_lost ? "lost" : "found";
  reply["from_disk"] = choice != plan.choices.end() && choice->is_from_disk;
  reply["step"] = commit->facts.step;
  reply["world_size"] = commit->facts.world_size;
  co_return reply;
}

// Their order cannot tell states apart, since a script may skip the runs that are done when it starts again.
void Keeper::claim_unnamed(int local_rank, const std::string& program) {
  if (!unnamed_.emplace(local_rank, program).second) ambiguous_.insert(program);
  if (!ambiguous_.contains(program)) return;
  throw std::runtime_error(
      program + " makes several states in this job, so each needs a name, as in State(\"fold 2\", model=model)");
}

// Only for the job's first state: later ones, and a wrapper script's later programs, may well be new.
void Keeper::check_folder(const std::string& name) {
  const std::vector<Commit>& stored = holdings_.stored();
  if (stored.empty() || holdings_.counted(name) ||
      std::ranges::any_of(stored, [&](const Commit& each) { return each.facts.name == name; }))
    return;
  const auto related =
      std::ranges::find(stored, program_of(name), [](const Commit& each) { return program_of(each.facts.name); });
  if (related == stored.end()) {
    throw std::runtime_error(fmt::format("{} holds the state of {}, not of {}; choose another --state-dir",
                                         spec_.state_folder, program_of(stored.front().facts.name), program_of(name)));
  }
  journal_.warn(fmt::format("{} holds the state {}, but not {}, which starts from the beginning", spec_.state_folder,
                            related->facts.name, name));
}

Task<json> Keeper::commit(Client& client, const json& request) {
  const int rank = client.generation->assignment().first_rank + client.local_rank;
  waiting_since_[client.local_rank] = Time::clock::now();
  Replication::Made made{rank,
                         request.at("step"),
                         request.at("own_size"),
                         request.at("shared_size"),
                         request.at("fingerprint"),
                         request.value("error", "")};
  const Vote verdict = co_await client.generation->commit(client.name, std::move(made));
  if (!verdict.error.empty()) throw std::runtime_error(verdict.error);
  const auto& next = holdings_.next(client.name).parts;
  const auto buffer_of = [&](std::int64_t part) { return next.contains(part) ? next.at(part).buffer->id() : 0; };
  json reply{{"differs", verdict.differs}, {"own", buffer_of(rank)}, {"shared", buffer_of(shared_part)}};
  co_return reply;
}

void Keeper::close(std::function<void(const std::string&)> done) {
  if (generation_) std::exchange(generation_, nullptr)->close();
  const std::vector<const Commit*> commits = holdings_.worth_writing();
  if (spec_.state_folder.empty() || commits.empty()) return done({});
  // On a thread, so that the other nodes hear the job's result meanwhile, and can write theirs.
  reminder_.set(Time::clock::now() + reminder_interval(spec_));
  writing_ = std::async(std::launch::async, [this, commits, done = std::move(done)] {
    std::string error;
    try {
      for (const Commit* commit : commits) write_to_folder(spec_.state_folder, *commit);
    } catch (const std::exception& failure) {
      error = fmt::format("cannot write the state to {}: {}", spec_.state_folder, failure.what());
    }
    boost::asio::post(executor_, [=, this] {
      reminder_.set(std::nullopt);
      const auto last = std::ranges::find(commits.rbegin(), commits.rend(), false, &Commit::is_undecided);
      if (error.empty() && last != commits.rend())
        journal_.announce(fmt::format("the state of step {} is in {}", (*last)->facts.step, spec_.state_folder));
      done(error);
    });
  });
}

void Keeper::close_at_once() {
  if (!writing_.valid()) close([](const std::string& /*error*/) {});
  if (writing_.valid()) writing_.wait();
}

// A remote launcher would otherwise give up on this node.
void Keeper::remind_of_writing() {
  constexpr int said_at = 3;
  if (++reminders_ == said_at) journal_.announce("writing the state to " + spec_.state_folder);
  journal_.upstream().send(control::NodeReport::Kind::writing_state, "");
  reminder_.set(Time::clock::now() + reminder_interval(spec_));
}

}  // namespace idistrun::state
