#include "launcher/inspect/status_client.hpp"

#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <thread>

#include "launcher/diagnosis/quantities.hpp"
#include "launcher/diagnosis/stacks.hpp"
#include "launcher/diagnosis/status.hpp"
#include "launcher/output/message.hpp"
#include "rendezvous/protocol/json.hpp"
#include "runtime/base/progress_page.hpp"
#include "runtime/base/unix_socket.hpp"

namespace idistrun::inspect {
namespace {

// A listener's connections are listed under its name too.
std::set<std::string> agent_addresses() {
  std::set<std::string> names;
  const std::string mark = " @" + std::string(idist::progress::address_prefix);
  std::ifstream sockets("/proc/net/unix");
  for (std::string line; std::getline(sockets, line);) {
    if (const auto start = line.find(mark); start != std::string::npos) names.insert(line.substr(start + 2));
  }
  return names;
}

using diagnosis::counted;

constexpr std::chrono::milliseconds listing_timeout{5000}, status_timeout{30000}, watch_interval{2000};
constexpr std::size_t answer_limit = std::size_t{1} << 30;

struct SilentAgent : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Nothing if no agent of this user is at that address, or it ends meanwhile.
std::optional<nlohmann::json> ask_agent(const std::string& address, StatusRequest request) {
  const idist::Descriptor agent = idist::unix_socket::connect(address);
  const auto pid = agent ? idist::unix_socket::own_peer(agent.get()) : std::nullopt;
  if (!pid || send(agent.get(), &request, 1, MSG_NOSIGNAL) != 1) return std::nullopt;
  const auto timeout = request == StatusRequest::about ? listing_timeout : status_timeout;
  std::string text;
  std::array<char, 65536> buffer;
  for (ssize_t size = 1; size > 0 && text.size() < answer_limit;) {
    pollfd readable{agent.get(), POLLIN};
    if (poll(&readable, 1, static_cast<int>(timeout.count())) <= 0) {
      throw SilentAgent(fmt::format("the launcher's agent with pid {} does not answer; it may be stopped", *pid));
    }
    size = read(agent.get(), buffer.data(), buffer.size());
    text.append(buffer.data(), std::max<ssize_t>(size, 0));
  }
  auto answer = nlohmann::json::parse(text, nullptr, false);
  return answer.contains("job") ? std::optional(std::move(answer)) : std::nullopt;
}

std::string job_label(const nlohmann::json& job) {
  const std::string id = job.value("run_id", "none");
  return fmt::format("{} (pid {}{})", job.value("program", ""), job.value("pid", 0), id == "none" ? "" : ", id " + id);
}

std::string headline(const nlohmann::json& job) {
  const int seconds = job.value("seconds", 0), ranks = job.value("world_size", 0), restarts = job.value("restarts", 0);
  const std::string size = ranks == 0 ? "this node is waiting for others, or is a spare"
                                      : counted(ranks, "rank") + " on " + counted(job.value("nodes", 0), "node");
  return fmt::format("{}: {}, up {}:{:02}:{:02}{}\n", output::one_line(job_label(job)), size, seconds / 3600,
                     seconds / 60 % 60, seconds % 60, restarts == 0 ? "" : ", " + counted(restarts, "restart"));
}

bool is_named(const nlohmann::json& job, const std::string& name) {
  return std::to_string(job.value("pid", 0)) == name || job.value("run_id", "") == name ||
         job.value("program", "") == name || job.value("slurm_job", nlohmann::json()) == name;
}

struct FoundJob {
  std::string address;
  std::string label;
};

std::string labels_of(const std::map<std::string, FoundJob>& jobs) {
  std::string text;
  for (const auto& [_, found] : jobs) text += (text.empty() ? "" : ", ") + found.label;
  return text;
}

// Returns its agent's address.
std::string choose_job(const std::optional<std::string>& name) {
  std::map<std::string, FoundJob> all, chosen;
  std::optional<std::string> silence;
  for (const std::string& address : agent_addresses()) {
    try {
      const auto answer = ask_agent(address, StatusRequest::about);
      if (!answer) continue;
      const nlohmann::json& job = answer->at("job");
      const std::string identity = answer->value("identity", "") + " " + job.value("run_id", "");
      const FoundJob found{address, job_label(job)};
      all.emplace(identity, found);
      if (name && !is_named(job, *name)) continue;
      // A spare knows nothing of the ranks.
      if (!chosen.contains(identity) || job.value("world_size", 0) > 0) chosen[identity] = found;
    } catch (const SilentAgent& error) {
      silence = error.what();
    }
  }
  if (chosen.size() == 1) return chosen.begin()->second.address;
  if (!chosen.empty())
    throw cli::UsageError("several jobs are running here; give the pid of one: " + labels_of(chosen));
  if (silence) throw SilentAgent(*silence);
  if (all.empty()) throw cli::UsageError("no job of yours is running here; ask on one of its nodes, as its owner");
  throw cli::UsageError(fmt::format("no job of yours is called '{}'; running here: {}", *name, labels_of(all)));
}

// Much of the text is the workers'.
std::string for_terminal(std::string_view text) {
  std::string shown;
  for (std::size_t end = 0; (end = text.find('\n')) != std::string_view::npos; text.remove_prefix(end + 1)) {
    shown += output::one_line(text.substr(0, end)) + "\n";
  }
  return shown;
}

std::string render(const cli::StatusQuery& query, const nlohmann::json& answer) {
  diagnosis::Snapshot job;
  membership::wire::read(answer.at("ranks"), job);
  if (query.as_json) {
    nlohmann::json object =
        query.stacks ? nlohmann::json{{"stacks", diagnosis::stacks_json(job)}} : diagnosis::status_json(job);
    object["version"] = 1;
    object["job"] = answer.at("job");
    return membership::wire::json_text(object) + "\n";
  }
  std::string head = headline(answer.at("job"));
  if (job.empty()) return head;
  return head + for_terminal(query.stacks ? "\n" + diagnosis::stacks_text(job) : diagnosis::status_text(job));
}

}  // namespace

void show_status(const cli::StatusQuery& query, const std::function<void(const std::string&)>& print) {
  const std::string address = choose_job(query.job);
  const bool redraws = query.watches && !query.as_json && isatty(STDOUT_FILENO);
  for (bool is_first = true;; is_first = false) {
    const auto answer = ask_agent(address, query.stacks ? StatusRequest::stacks : StatusRequest::ranks);
    if (!answer && query.watches) return;
    if (!answer) throw std::runtime_error("the job has just ended");
    print((redraws ? "\x1b[H\x1b[2J" : is_first || query.as_json ? "" : "\n") + render(query, *answer));
    if (!query.watches) return;
    std::this_thread::sleep_for(watch_interval);
  }
}

}  // namespace idistrun::inspect
