// Decides which node a remote launcher asks for the job's status. Any node that has workers can survey them all, so one
// is asked at a time, and the next only if that one is slow or has none. It does no I/O.
#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "launcher/control/reports.hpp"
#include "launcher/control/status.hpp"

namespace idistrun::remote {

class StatusRounds {
 public:
  using Time = std::chrono::steady_clock::time_point;

  struct Ask {
    int process = 0;
    control::StatusQuestion question;
  };
  // The last that is heard of a round.
  struct Conclude {
    enum class Kind { answered, no_workers, silence, too_large };

    int round = 0;
    Kind kind = Kind::answered;
    std::string answer;
  };
  using Action = std::variant<Ask, Conclude>;

  // Returns the round's number, or nothing if too many are under way.
  std::optional<int> begin(bool stacks, Time now);
  void hear(int process, const control::NodeReport& report, Time now);
  void ended(int process);

  std::vector<Action> advance(Time now);
  // When advance() is due again.
  std::optional<Time> deadline() const;

 private:
  struct Round {
    bool stacks = false;
    Time began;
    Time ask_next_at;
    Time give_up_at;
    std::set<int> asked;
    std::map<int, std::string> awaited;  // by node, with its answer so far
    std::optional<Conclude> result;
  };

  void hear_answer(const control::NodeReport& report, Time now);
  void forget(int node);
  std::optional<int> choose_node(const Round& round) const;

  std::map<int, int> processes_;  // by node, from its first generation until it is done
  std::set<int> unheard_;         // nodes that have not taken their last question
  std::map<int, Round> rounds_;
  int last_round_ = 0;
};

}  // namespace idistrun::remote
