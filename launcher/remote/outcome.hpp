// What a remote launcher makes of its nodes' reports: which messages to show, whether the job can still start, and how
// it ended.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "launcher/control/reports.hpp"
#include "launcher/job/remote_spec.hpp"
#include "runtime/base/exit_codes.hpp"

namespace idistrun::remote {

class JobOutcome {
 public:
  struct Result {
    int code = 0;
    std::string text;
    std::optional<int> rank;  // of the root cause
  };

  explicit JobOutcome(const job::RemoteSpec& spec) : spec_(spec) {}

  // Both may return something to tell the user now.
  std::optional<std::string> hear(const control::NodeReport& report, int process = 0);
  std::optional<std::string> process_ended(int index, int code);

  // These two are for before the job has started.
  void fail(const std::string& reason, int code = idist::exit_codes::launcher_failure);
  void interrupt(int signal);
  // SIGUSR1 has come. Unless the job starts after all, that is the result.
  void pause() { is_pausing_ = true; }

  // The remote launcher has stopped waiting for the nodes that are left.
  void give_up();

  bool has_failed() const { return !verdicts_.empty() && verdicts_.begin()->second.code != 0; }
  bool has_verdict() const { return !verdicts_.empty(); }
  bool has_started() const { return !started_.empty(); }
  // Under srun.
  bool has_all_output(int node) const { return ended_streams_.contains(node) && ended_streams_.at(node) == 2; }
  bool is_doomed() const { return !failures_.empty(); }
  Result result() const;

 private:
  // Every node sends such a message, and after a restart the same words can be news again.
  struct Repeats {
    int shown = 0;
    std::map<int, int> heard;  // by node
  };

  void doubt_output(const std::string& cause);
  Result jobs_result() const;

  const job::RemoteSpec& spec_;
  std::set<int> started_;
  std::map<int, Result> verdicts_;     // by node
  std::map<int, int> culprits_;        // by node
  std::map<int, int> ended_streams_;   // by node
  std::optional<Result> last_leaver_;  // of an elastic job; it counts only if no node brings the job's verdict
  std::optional<Result> lost_output_;  // takes the place of a success
  std::set<int> finishers_;            // the remote processes of nodes that have run workers, and brought the verdict
  std::vector<Result> failures_;
  std::map<std::string, Repeats> messages_;  // of the whole job
  std::string first_loss_;
  bool is_pausing_ = false;
};

}  // namespace idistrun::remote
