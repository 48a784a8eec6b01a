// --post-mortem. A rank that has raised asks for a prompt before it exits, so no other rank has lost it yet. Node 0
// grants the first of a generation that is no mere loss of a peer. All other ranks are stopped meanwhile, since their
// own timeouts would end the job.
#pragma once

#include <boost/asio/any_io_executor.hpp>
#include <map>
#include <memory>

#include "launcher/diagnosis/last_words.hpp"
#include "launcher/inspect/local_listener.hpp"
#include "launcher/inspect/local_ranks.hpp"
#include "launcher/inspect/survey.hpp"

namespace idistrun::inspect {

// Must live as long as the event loop runs.
class PostMortem {
 public:
  PostMortem(const boost::asio::any_io_executor& executor, workers::WorkerGroup& workers, LocalRanks& ranks,
             SendNote send)
      : workers_(workers), ranks_(ranks), send_(std::move(send)), alarm_(executor, [this] { ask(); }) {}

  void begin() {
    askers_.clear();
    granted_.reset();
    prompted_.reset();
    stage_ = Stage::undecided;
  }

  // The worker opens its prompt if it is sent a byte, and exits if it is hung up on.
  void request(int local_rank, LocalSocket socket) {
    const auto exception = ranks_.testimony(local_rank).exception;
    if (stage_ == Stage::over || workers_.is_stopping() || !exception ||
        diagnosis::read_exception(*exception).is_communication) {
      return;
    }
    askers_.try_emplace(workers_.assignment().first_rank + local_rank,
                        Asker{std::make_shared<LocalSocket>(std::move(socket)), ranks_.begin_debugging(local_rank)});
    ask();
  }

  void hear(const membership::Note& note) {
    if (const auto* request = std::get_if<membership::PostMortemRequest>(&note.body)) {
      if (!granted_) granted_ = request->rank;
      send_({.body = membership::PostMortemTurn{*granted_, stage_ == Stage::over}});
    } else if (const auto* turn = std::get_if<membership::PostMortemTurn>(&note.body)) {
      turn->is_over ? end() : open(turn->rank);
    }
  }

  // Of ranks that raise together, the first to ask gets the prompt, so it must also count as the first to have raised.
  diagnosis::Testimony testimony(int local_rank) {
    constexpr std::int64_t head_start_microseconds = 1'000'000;
    diagnosis::Testimony told = ranks_.testimony(local_rank);
    if (told.exception && prompted_ == told.state.rank) told.exception->microseconds -= head_start_microseconds;
    return told;
  }

 private:
  enum class Stage { undecided, open, over };

  struct Asker {
    Caller socket;
    std::shared_ptr<void> debugging;
  };

  // Again and again, since a note can be lost.
  void ask() {
    if (askers_.empty() || stage_ != Stage::undecided) return;
    alarm_.set(net::Alarm::Time::clock::now() + std::chrono::seconds(2));
    send_({0, membership::PostMortemRequest{askers_.begin()->first}});
  }

  void open(int rank) {
    if (stage_ != Stage::undecided || workers_.is_stopping()) return;
    stage_ = Stage::open;
    prompted_ = rank;
    workers_.signal_others(rank, SIGSTOP);
    if (!askers_.contains(rank)) return;
    const Caller& socket = askers_.at(rank).socket;
    send_answer(socket, "Y");
    socket->async_wait(LocalSocket::wait_read, [this, rank](boost::system::error_code error) {
      if (!error) send_({.body = membership::PostMortemTurn{rank, true}});
    });
  }

  void end() {
    if (std::exchange(stage_, Stage::over) == Stage::open) workers_.signal_others(membership::unstated, SIGCONT);
    askers_.clear();
  }

  workers::WorkerGroup& workers_;
  LocalRanks& ranks_;
  SendNote send_;
  net::Alarm alarm_;
  std::map<int, Asker> askers_;  // by rank
  std::optional<int> granted_;   // on node 0
  std::optional<int> prompted_;
  Stage stage_ = Stage::undecided;
};

}  // namespace idistrun::inspect
