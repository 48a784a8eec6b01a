#include "launcher/inspect/inspection.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <boost/asio/write.hpp>
#include <nlohmann/json.hpp>

#include "launcher/inspect/status_client.hpp"
#include "rendezvous/protocol/json.hpp"
#include "runtime/base/progress_page.hpp"
#include "runtime/base/unix_socket.hpp"

namespace idistrun::inspect {
namespace {

constexpr char python_greeting = 'Y';  // as in hook/hook.py
constexpr std::size_t spare_callers = 64;

}  // namespace

Inspection::Inspection(const boost::asio::any_io_executor& executor, const job::JobSpec& spec, events::Journal& journal,
                       workers::WorkerGroup& workers, const SendNote& send)
    : spec_(spec),
      workers_(workers),
      ranks_(executor, spec, journal, workers, [this](double seconds) { hangs_.ranks_waited(seconds); }),
      survey_(executor, ranks_, send),
      hangs_(spec.hangs, journal, workers, survey_, send),
      mpi_(executor, journal, workers, survey_),
      watchdog_(executor, spec.watchdog, workers),
      acceptor_(executor),
      accept_again_(executor, [this] { accept(); }) {
  try {
    const int listener = idist::unix_socket::listen(idist::progress::agent_address(getpid())).release();
    acceptor_.assign({}, process::Descriptor(listener, "listen").release());
    accept();
  } catch (const std::system_error& error) {
    journal.warn("going on without hang reports and --status: " + process::explain_shortage(error.code()));
  }
}

void Inspection::begin(const job::RankAssignment& assignment) {
  is_in_generation_ = true;
  ranks_.begin();
  survey_.begin(assignment);
  hangs_.begin();
  watchdog_.begin();
}

void Inspection::hear(const membership::Note& note) {
  if (!is_in_generation_) return;
  survey_.hear(note);
  hangs_.hear(note);
}

void Inspection::accept() {
  acceptor_.async_wait(LocalSocket::wait_read, [this](boost::system::error_code /*error*/) {
    if (!acceptor_.is_open()) return;
    const int number = accept4(acceptor_.native_handle(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (number < 0 && errno != EAGAIN)
      return accept_again_.set(net::Alarm::Time::clock::now() + std::chrono::seconds(1));
    accept();
    if (number < 0) return;
    const auto caller = std::make_shared<LocalSocket>(acceptor_.get_executor(), LocalSocket::protocol_type(), number);
    const auto pid = idist::unix_socket::own_peer(number);
    if (!pid) return;
    std::erase_if(callers_, [](const auto& each) { return each.expired(); });
    if (callers_.size() >= spare_callers + spec_.workers) {
      callers_.front().lock()->close();
      callers_.pop_front();
    }
    callers_.push_back(caller);
    caller->async_wait(LocalSocket::wait_read, [this, caller, pid](boost::system::error_code /*error*/) {
      if (caller->is_open()) greet(caller, *pid);
    });
  });
}

void Inspection::greet(const std::shared_ptr<LocalSocket>& caller, pid_t pid) {
  const idist::unix_socket::Received greeting =
      idist::unix_socket::receive(caller->native_handle(), 1).value_or(idist::unix_socket::Received());
  const char letter = greeting.text.empty() ? '\0' : greeting.text.front();
  const auto request = static_cast<StatusRequest>(letter);
  workers_.catch_up();
  if (letter == idist::progress::page_greeting) {
    ranks_.add_page(pid, greeting.attached.get());
  } else if (letter == python_greeting) {
    ranks_.add_python(pid, std::move(*caller));
  } else if (takes_part() && (request == StatusRequest::ranks || request == StatusRequest::stacks)) {
    survey_.ask({.usage = request == StatusRequest::ranks, .all_stacks = request == StatusRequest::stacks},
                [this, caller](const diagnosis::Snapshot& job) { answer(caller, job); });
  } else {
    answer(caller, {});
  }
}

void Inspection::answer(const std::shared_ptr<LocalSocket>& caller, const diagnosis::Snapshot& job) const {
  job::RankAssignment assignment = is_in_generation_ ? workers_.assignment() : job::RankAssignment();
  if (!takes_part()) assignment.node_count = assignment.world_size = 0;
  const auto slurm_job = cli::variable_setting(spec_.environment, "SLURM_JOB_ID");
  const nlohmann::json about{{"program", spec_.program.name},
                             {"run_id", spec_.rendezvous.run_id},
                             {"pid", getppid()},
                             {"slurm_job", slurm_job ? nlohmann::json(slurm_job->value) : nlohmann::json()},
                             {"nodes", assignment.node_count},
                             {"world_size", assignment.world_size},
                             {"generation", assignment.generation},
                             {"restarts", assignment.restarts},
                             {"seconds", (net::Alarm::Time::clock::now() - began_) / std::chrono::seconds(1)}};
  const job::RendezvousSpec& nodes = spec_.rendezvous;
  // Several nodes of one job may be on this machine.
  const std::string identity =
      nodes.max_nodes > 1 ? fmt::format("{}:{}", nodes.host, nodes.port) : std::to_string(getpid());
  const auto text = std::make_shared<std::string>(
      membership::wire::json_text({{"job", about}, {"identity", identity}, {"ranks", membership::wire::write(job)}}));
  boost::asio::async_write(*caller, boost::asio::buffer(*text), [caller, text](auto /*error*/, auto /*size*/) {});
}

}  // namespace idistrun::inspect
