// Decides which hosts a remote launcher reaches through ssh, and when each launcher gets its request or is sent away.
// It does no I/O: the remote launcher tells it what has happened, and performs what advance() returns.
//
// A job of fixed size needs every host, so no launcher gets its request until all are ready. An elastic job starts with
// those that are. Only its first launcher listens. All later ones connect to launchers that are in the job already, so
// that it can never split in two.
#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <variant>

#include "launcher/control/commands.hpp"
#include "launcher/control/reports.hpp"

namespace idistrun::remote {

class Fleet {
 public:
  using Time = std::chrono::steady_clock::time_point;
  using Node = job::RemoteSpec::Node;

  struct Connect {
    int process = 0;
    Node node;
  };
  struct SendRequest {
    int process = 0;
    job::LaunchRequest request;
  };
  // The launcher gets TERM, and leaves the job.
  struct Dismiss {
    int process = 0;
  };
  // The launcher has no workers, and its remote process is killed.
  struct Drop {
    int process = 0;
  };
  struct Warn {
    std::string text;
  };
  // The job can no longer start.
  struct Fail {
    std::string text;
  };
  using Action = std::variant<Connect, SendRequest, Dismiss, Drop, Warn, Fail>;

  Fleet(const job::RemoteSpec& spec, Time now);

  void list(std::vector<Node> hosts) { listed_ = std::move(hosts); }
  void ready(int process, const control::RemoteFacts& facts);
  void hear(int process, const control::NodeReport& report, Time now);
  // `errors` is what the remote process wrote before it had a request.
  void ended(int process, int code, std::string_view errors, Time now);

  // No more hosts are called, and no more requests given.
  void close() { is_closed_ = true; }
  // For when the job has its verdict: those that never had workers may wait for it in vain.
  void drop_idle();

  std::vector<Action> advance(Time now);

  bool is_logging_in() const { return count(Stage::logging_in) > 0; }
  // Whether no launcher is left that could yet bring a result.
  bool is_exhausted() const;

 private:
  enum class Stage { logging_in, ready, requested, joined };

  struct Launcher {
    Node node;
    Stage stage = Stage::logging_in;
    Time since;
    control::RemoteFacts facts;
    int workers = 0;  // 0 while it is for the node to count them
    bool has_run = false;
    bool is_leaving = false;  // at our wish
    bool is_kept = false;     // though no longer listed
    std::string complaint;

    bool is(Stage wanted) const { return stage == wanted && !is_leaving; }
  };
  struct Penalty {
    int failures = 0;
    Time until;
  };

  int count(Stage stage) const;
  bool suffices(const std::vector<const Launcher*>& launchers, int least_workers) const;
  void penalize(const Launcher& launcher, const std::string& reason, Time now);
  void drop(int process);
  void drop_overdue(Time now);
  void release_unlisted(Time now);
  bool call_hosts(Time now);
  void choose_listener(bool has_called_all, Time now);
  void wait_for_hosts(Time now);
  void send_request(int process, Time now);
  std::string who_is_logging_in() const;

  const job::RemoteSpec& spec_;
  const job::RendezvousSpec& bounds_;
  Time began_;
  Time next_reminder_;
  std::vector<Node> listed_;
  std::map<int, Launcher> launchers_;         // by remote process, while that runs
  std::map<std::string, Penalty> penalties_;  // by host
  std::optional<int> listener_;               // the process whose launcher gathers the first generation
  std::optional<int> coordinator_;
  std::optional<Time> sufficed_;
  std::vector<Action> actions_;
  int processes_ = 0;
  int requests_ = 0;
  bool has_started_ = false;
  bool is_closed_ = false;
};

}  // namespace idistrun::remote
