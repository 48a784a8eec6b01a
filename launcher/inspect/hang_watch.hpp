// Turns long waits into reports and failures. A node whose ranks have waited too long tells node 0, which surveys the
// job and judges. So a healthy job sends nothing, and a lost note is made up for by the next.
#pragma once

#include "launcher/diagnosis/hang.hpp"
#include "launcher/inspect/survey.hpp"

namespace idistrun::inspect {

class HangWatch {
 public:
  HangWatch(const job::HangSpec& spec, events::Journal& journal, workers::WorkerGroup& workers, Survey& survey,
            SendNote send);

  void begin() { reported_.reset(); }
  void ranks_waited(double seconds);

  void hear(const membership::Note& note);

 private:
  using Time = net::Alarm::Time;
  using Stalled = membership::Stalled;
  struct Reported {
    Time time;
    double seconds = 0;
    std::vector<int> suspects;
  };

  void investigate(const Stalled& stalled);
  std::optional<diagnosis::Hang> judge(const diagnosis::Snapshot& job, const Stalled& limits) const;
  bool is_news(const diagnosis::Hang& hang) const;
  void act_on(const diagnosis::Hang& hang, const diagnosis::Snapshot& job);

  const job::HangSpec& spec_;
  events::Journal& journal_;
  workers::WorkerGroup& workers_;
  Survey& survey_;
  SendNote send_;
  bool is_investigating_ = false;
  Time investigated_;
  std::optional<Reported> reported_;
};

}  // namespace idistrun::inspect
