// Gathers the state of every rank of the job: one note to all nodes, and their answers. Any node can ask, and one that
// is silent only leaves its ranks unreachable.
#pragma once

#include "launcher/inspect/local_ranks.hpp"

namespace idistrun::inspect {

using SendNote = std::function<void(membership::Note)>;

// Must live as long as the event loop runs.
class Survey {
 public:
  // It gets no ranks if the generation ends first, or too many surveys are under way.
  using Done = std::function<void(const diagnosis::Snapshot&)>;

  Survey(const boost::asio::any_io_executor& executor, LocalRanks& local, SendNote send);

  void begin(const job::RankAssignment& assignment);
  void ask(const membership::SurveyScope& scope, Done done);

  void hear(const membership::Note& note);

 private:
  struct Round {
    Done done;
    net::Alarm::Time deadline;
    std::int64_t asked_at = 0;  // in microseconds since the epoch
    diagnosis::Snapshot job;
    int missing = 0;
  };

  void reply(int to, int round, std::int64_t heard_at, LocalRanks::States states);
  void take(int round, int node, LocalRanks::States states);
  void finish(int round);
  void on_alarm();

  LocalRanks& local_;
  SendNote send_;
  net::Alarm alarm_;
  job::RankAssignment assignment_;
  std::map<int, Round> rounds_;
  int next_round_ = 0;
};

}  // namespace idistrun::inspect
