// Follows up a worker's end while the others run on. After a success, node 0 looks now and then whether they wait for
// that worker, which would be for ever. After a failure for the lack of a peer, all nodes note where their idle ranks
// are.
#pragma once

#include "launcher/diagnosis/hang.hpp"
#include "launcher/inspect/survey.hpp"

namespace idistrun::inspect {

// Must live as long as the event loop runs.
class DepartureWatch {
 public:
  DepartureWatch(const boost::asio::any_io_executor& executor, workers::WorkerGroup& workers, LocalRanks& ranks,
                 Survey& survey, SendNote send)
      : workers_(workers),
        ranks_(ranks),
        survey_(survey),
        send_(std::move(send)),
        survey_alarm_(executor, [this] { look_for_waiters(); }),
        stack_alarm_(executor, [this] { ask_for_stacks(); }) {}

  void begin() {
    told_ = heard_ = {};
    survey_alarm_.set(std::nullopt);
    stack_alarm_.set(std::nullopt);
  }

  void worker_ended(const diagnosis::Finding& finding) {
    const bool has_failed = finding.cause == diagnosis::Cause::communication;
    if (has_failed || finding.cause == diagnosis::Cause::none) tell(has_failed);
  }

  void tell(bool has_failed) {
    if (workers_.assignment().world_size == 1 || std::exchange(told_[has_failed], true)) return;
    const membership::Note note{0, membership::Departure{has_failed}};
    workers_.assignment().node_rank == 0 ? hear(note) : send_(note);
  }

  void hear(const membership::Note& note) {
    if (std::holds_alternative<membership::LookAtIdleRanks>(note.body) && !workers_.is_stopping())
      ranks_.look_at_idle();
    const auto* departure = std::get_if<membership::Departure>(&note.body);
    if (!departure || std::exchange(heard_[departure->has_failed], true)) return;
    // Mostly a better suspect turns up first, and the job is stopped.
    if (departure->has_failed) return stack_alarm_.set(Time::clock::now() + std::chrono::seconds(1));
    departed_ = Time::clock::now();
    survey_alarm_.set(departed_ + least_wait);
  }

 private:
  using Time = net::Alarm::Time;

  static constexpr std::chrono::seconds least_wait{5}, least_pause{2}, longest_pause{60};

  void ask_for_stacks() {
    if (!workers_.is_stopping()) send_({.body = membership::LookAtIdleRanks{}});
  }

  void look_for_waiters() {
    if (workers_.is_stopping()) return;
    survey_.ask({}, [this, departed = departed_](const diagnosis::Snapshot& job) {
      if (!heard_[0] || departed != departed_) return;
      const Time now = Time::clock::now();
      survey_alarm_.set(now + std::clamp<Time::duration>((now - departed_) / 8, least_pause, longest_pause));
      const auto hang = diagnosis::find_desertion(job, std::chrono::duration<double>(least_wait).count());
      if (hang && hang->failure) send_({job[hang->waiter].node, membership::HangTimeout{*hang->failure}});
    });
  }

  workers::WorkerGroup& workers_;
  LocalRanks& ranks_;
  Survey& survey_;
  SendNote send_;
  net::Alarm survey_alarm_;
  net::Alarm stack_alarm_;
  std::array<bool, 2> told_{}, heard_{};  // of a success, and of a failure
  Time departed_;
};

}  // namespace idistrun::inspect
