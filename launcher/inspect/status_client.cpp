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
#include <tuple>

#include "launcher/diagnosis/quantities.hpp"
#include "launcher/inspect/status_answer.hpp"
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

std::string headline(const nlohmann::json& job, bool is_remote_launcher) {
  const char* idle =
      is_remote_launcher ? "no node has workers just now" : "this node is waiting for others, or is a spare";
  const int seconds = job.value("seconds", 0), ranks = job.value("world_size", 0), restarts = job.value("restarts", 0);
  const std::string size = ranks == 0 ? idle : counted(ranks, "rank") + " on " + counted(job.value("nodes", 0), "node");
  return fmt::format("{}: {}, up {}:{:02}:{:02}{}\n", output::one_line(job_label(job)), size, seconds / 3600,
                     seconds / 60 % 60, seconds % 60, restarts == 0 ? "" : ", " + counted(restarts, "restart"));
}

bool is_named(const nlohmann::json& job, const std::string& name) {
  return std::to_string(job.value("pid", 0)) == name || job.value("run_id", "") == name ||
         job.value("program", "") == name || job.value("slurm_job", nlohmann::json()) == name;
}

// An agent or a remote launcher.
struct Launcher {
  std::string address;
  nlohmann::json job;
  bool is_remote = false;
};

// Those of one job, the best to ask first.
using Launchers = std::vector<Launcher>;

// The user knows the job by the launcher that they started.
const Launcher& started_by_user(const Launchers& launchers) {
  const auto remote = std::ranges::find_if(launchers, &Launcher::is_remote);
  return remote == launchers.end() ? launchers.front() : *remote;
}

std::string labels_of(const std::map<std::string, Launchers>& jobs) {
  std::string text;
  for (const auto& [_, launchers] : jobs)
    text += (text.empty() ? "" : ", ") + job_label(started_by_user(launchers).job);
  return text;
}

Launchers choose_job(const std::optional<std::string>& name) {
  std::map<std::string, Launchers> all;
  std::optional<std::string> silence;
  for (const std::string& address : agent_addresses()) {
    try {
      const auto answer = ask_agent(address, StatusRequest::about);
      if (!answer) continue;
      const nlohmann::json& job = answer->at("job");
      const std::string identity =
          answer->value("remote_job", answer->value("identity", "") + " " + job.value("run_id", ""));
      all[identity].push_back({address, job, answer->value("is_remote_launcher", false)});
    } catch (const SilentAgent& error) {
      silence = error.what();
    }
  }
  const auto is_wanted = [&](const Launcher& each) { return !name || is_named(each.job, *name); };
  auto chosen = all;
  std::erase_if(chosen, [&](const auto& each) { return std::ranges::none_of(each.second, is_wanted); });
  if (chosen.size() == 1) {
    // A spare knows nothing of the ranks, and a remote launcher's answers travel behind the job's output.
    std::ranges::sort(chosen.begin()->second, std::greater(), [&](const Launcher& each) {
      return std::tuple(each.job.value("world_size", 0) > 0, each.is_remote, is_wanted(each));
    });
    return chosen.begin()->second;
  }
  if (!chosen.empty())
    throw cli::UsageError("several jobs are running here; give the pid of one: " + labels_of(chosen));
  if (silence) throw SilentAgent(*silence);
  if (all.empty()) {
    throw cli::UsageError(
        "no job of yours is running here; ask where it was started or on one of its nodes, as its owner");
  }
  throw cli::UsageError(fmt::format("no job of yours is called '{}'; running here: {}", *name, labels_of(all)));
}

// Nothing if the job has ended. A node that leaves an elastic job, or becomes a spare, does not end it.
std::optional<nlohmann::json> ask_job(const Launchers& launchers, StatusRequest request) {
  const Launcher& known = started_by_user(launchers);
  auto answer = ask_agent(launchers.front().address, request);
  const bool has_ranks = answer && answer->at("job").value("world_size", 0) > 0;
  if (!has_ranks && &known != &launchers.front()) answer = ask_agent(known.address, request);
  if (answer && answer->contains("error")) throw std::runtime_error(output::one_line(answer->value("error", "")));
  if (answer) answer->at("job")["pid"] = known.job.value("pid", 0);
  return answer;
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
  if (answer.contains("ranks")) membership::wire::read(answer.at("ranks"), job);
  nlohmann::json summary = answer.contains("ranks") ? summarize(job, query.stacks) : answer.at("summary");
  if (!query.as_json) {
    return headline(answer.at("job"), answer.value("is_remote_launcher", false)) +
           for_terminal(summary.value("text", ""));
  }
  nlohmann::json& object = summary.at("fields");
  object["version"] = 1;
  object["job"] = answer.at("job");
  return membership::wire::json_text(object) + "\n";
}

}  // namespace

void show_status(const cli::StatusQuery& query, const std::function<void(const std::string&)>& print) {
  const Launchers launchers = choose_job(query.job);
  const bool redraws = query.watches && !query.as_json && isatty(STDOUT_FILENO);
  for (bool is_first = true;; is_first = false) {
    const auto answer = ask_job(launchers, query.stacks ? StatusRequest::stacks : StatusRequest::ranks);
    if (!answer && query.watches) return;
    if (!answer) throw std::runtime_error("the job has just ended");
    print((redraws ? "\x1b[H\x1b[2J" : is_first || query.as_json ? "" : "\n") + render(query, *answer));
    if (!query.watches) return;
    std::this_thread::sleep_for(watch_interval);
  }
}

}  // namespace idistrun::inspect
