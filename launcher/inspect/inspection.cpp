#include "launcher/inspect/inspection.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <csignal>
#include <nlohmann/json.hpp>

#include "launcher/inspect/jax_answer.hpp"
#include "launcher/inspect/status_answer.hpp"
#include "launcher/process/vitals.hpp"
#include "rendezvous/protocol/json.hpp"
#include "runtime/base/progress_page.hpp"
#include "runtime/base/unix_socket.hpp"

namespace idistrun::inspect {
namespace {

constexpr char python_greeting = 'Y';       // as in hook/hook.py
constexpr char post_mortem_greeting = 'M';  // as in hook/debugger.py
constexpr char jax_greeting = 'X';          // as in hook/with_jax.py
constexpr char state_greeting = 'K';
constexpr std::size_t spare_callers = 64;

}  // namespace

Inspection::Inspection(const boost::asio::any_io_executor& executor, const job::JobSpec& spec, events::Journal& journal,
                       workers::WorkerGroup& workers, const SendNote& send,
                       std::function<void(tunnel::Visitor)> pass_on)
    : spec_(spec),
      workers_(workers),
      ranks_(
          executor, spec, journal, workers,
          [this](double seconds, bool has_overrun) {
            hangs_.ranks_waited(seconds, has_overrun);
            stragglers_.after_pulse();
            stranded_.after_pulse();
          },
          [this] { departures_.tell(false); }),
      survey_(executor, ranks_, send),
      hangs_(spec.hangs, journal, workers, survey_, send),
      stragglers_(executor, spec.hangs, journal, workers, ranks_, survey_, send),
      departures_(executor, workers, ranks_, survey_, send),
      mpi_(executor, journal, workers, survey_),
      watchdog_(executor, spec.watchdog, workers),
      post_mortem_(executor, workers, ranks_, send),
      stranded_(workers, ranks_, survey_),
      pass_on_(std::move(pass_on)),
      listener_(executor, spare_callers + 2 * static_cast<std::size_t>(spec.workers),
                std::bind_front(&Inspection::greet, this)) {
  workers.observe({.testimony = std::bind_front(&PostMortem::testimony, &post_mortem_),
                   .ended = std::bind_front(&DepartureWatch::worker_ended, &departures_)});
  try {
    listener_.open();
  } catch (const std::system_error& error) {
    journal.warn("going on without hang reports and --status: " + process::explain_shortage(error.code()));
  }
}

void Inspection::begin(const job::RankAssignment& assignment) {
  is_in_generation_ = true;
  ranks_.begin();
  survey_.begin(assignment);
  hangs_.begin();
  stragglers_.begin();
  departures_.begin();
  watchdog_.begin();
  post_mortem_.begin();
}

void Inspection::hear(const membership::Note& note) {
  if (!is_in_generation_) return;
  survey_.hear(note);
  hangs_.hear(note);
  stragglers_.hear(note);
  departures_.hear(note);
  post_mortem_.hear(note);
}

void Inspection::greet(const Caller& caller, pid_t pid) {
  const idist::unix_socket::Received greeting =
      idist::unix_socket::receive(caller->native_handle(), 1).value_or(idist::unix_socket::Received());
  const char letter = greeting.text.empty() ? '\0' : greeting.text.front();
  const auto request = static_cast<StatusRequest>(letter);
  using Wants = tunnel::Visitor::Wants;
  const auto wants = static_cast<Wants>(letter);
  workers_.catch_up();
  if (letter == idist::progress::page_greeting) {
    ranks_.add_page(pid, greeting.attached.get());
  } else if (letter == python_greeting) {
    ranks_.add_python(pid, std::move(*caller));
  } else if (letter == idist::heartbeats::page_greeting) {
    ranks_.add_heartbeats(pid, greeting.attached.get());
  } else if (letter == post_mortem_greeting || letter == state_greeting || letter == jax_greeting ||
             wants == Wants::prompt || wants == Wants::caller) {
    greet_rank(caller, pid, letter);
  } else if (request == StatusRequest::ranks || request == StatusRequest::stacks) {
    survey(request == StatusRequest::stacks, std::bind_front(&Inspection::answer, this, caller));
  } else {
    answer(caller, {});
  }
}

void Inspection::greet_rank(const Caller& caller, pid_t pid, char letter) {
  const auto local_rank = workers_.local_rank_of(pid);
  if (!local_rank) return;
  if (letter == state_greeting) return keeper_->admit(*local_rank, std::move(*caller));
  if (letter == jax_greeting) {
    return send_answer(caller,
                       membership::wire::json_text(describe_for_jax(spec_, workers_.assignment(), *local_rank)));
  }
  if (letter == post_mortem_greeting) return post_mortem_.request(*local_rank, std::move(*caller));
  const auto wants = static_cast<tunnel::Visitor::Wants>(letter);
  pass_on_({.socket = std::move(*caller),
            .wants = wants,
            .rank = workers_.assignment().first_rank + *local_rank,
            .host = spec_.hostname,
            .is_local = true,
            .held = wants == tunnel::Visitor::Wants::prompt ? ranks_.begin_debugging(*local_rank) : nullptr,
            .interrupt = [this, pid] {
              if (workers_.local_rank_of(pid)) process::signal_main_thread(pid, SIGINT);
            }});
}

void Inspection::survey(bool stacks, Survey::Done done) {
  takes_part() ? survey_.ask({.usage = !stacks, .all_stacks = stacks}, std::move(done)) : done({});
}

void Inspection::summarize_job(bool stacks, std::function<void(const std::string&)> done) {
  workers_.catch_up();
  survey(stacks, [this, stacks, done = std::move(done)](const diagnosis::Snapshot& job) {
    done(job.empty() ? "" : membership::wire::json_text({{"job", about()}, {"summary", summarize(job, stacks)}}));
  });
}

std::vector<diagnosis::Heartbeat> Inspection::heartbeats() const {
  std::vector<diagnosis::Heartbeat> all;
  for (const WatchedRank& rank : ranks_.watched()) all.push_back(rank.heartbeats().state());
  return all;
}

nlohmann::json Inspection::about() const {
  job::RankAssignment assignment = is_in_generation_ ? workers_.assignment() : job::RankAssignment();
  if (!takes_part()) assignment.node_count = assignment.world_size = 0;
  return describe_job(spec_, assignment, began_);
}

void Inspection::answer(const Caller& caller, const diagnosis::Snapshot& job) const {
  const job::RendezvousSpec& nodes = spec_.rendezvous;
  // Several nodes of one job may be on this machine.
  const std::string identity =
      nodes.max_nodes > 1 ? fmt::format("{}:{}", nodes.host, nodes.port) : std::to_string(getpid());
  nlohmann::json said{{"job", about()}, {"identity", identity}, {"ranks", membership::wire::write(job)}};
  if (spec_.control) said["remote_job"] = spec_.control->mark;
  send_answer(caller, membership::wire::json_text(said));
}

}  // namespace idistrun::inspect
