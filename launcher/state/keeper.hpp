// Keeps the workers' training state, and answers their requests for it.
//
// A worker has one connection for each state. It sends a line of JSON, and gets one back, with a descriptor where that
// is due. runtime/python/idistrun/state/keeper.py and runtime/training/checkpoint/keeper.cpp are the other end.
//
//   open     program, and `key` if the state has a name  ->  status, step, world_size, from_disk, and this rank's place
//   read     part                                        ->  size, and the part
//   reserve  shared, size                                ->  buffer, capacity, and the buffer
//   commit   step, own_size, shared_size, fingerprint    ->  differs, and the buffers of the next commit
//
// The status is off, none, found, lost, or unknown if all nodes are new to the job.
// Any answer may be an `error` instead, with `rank_lost` if that is another rank's fault.
#pragma once

#include <boost/asio/local/stream_protocol.hpp>
#include <future>
#include <nlohmann/json_fwd.hpp>

#include "launcher/events/journal.hpp"
#include "launcher/job/spec.hpp"
#include "launcher/state/replication.hpp"

namespace idistrun::state {

// Must live as long as the event loop runs.
class Keeper {
 public:
  using Socket = boost::asio::local::stream_protocol::socket;
  using Time = std::chrono::steady_clock::time_point;

  Keeper(boost::asio::any_io_executor executor, const job::JobSpec& spec, events::Journal& journal,
         std::function<void(membership::Note)> send);

  void begin(const job::RankAssignment& assignment, const std::string& own_address);
  void hear(const membership::Note& note);
  void admit(int local_rank, Socket socket);
  void note_exit(int rank);
  // Nothing unless it is in a commit.
  std::optional<Time> waiting_since(int local_rank) const;
  // At the job's end. Writes the last commits to --state-dir, and then calls `done` with an error or "".
  void close(std::function<void(const std::string& error)> done);
  // For an agent that is about to exit without its event loop.
  void close_at_once();

 private:
  struct Client {
    Socket socket;
    int local_rank = 0;
    std::shared_ptr<Replication> generation;
    std::string name;
    std::shared_ptr<Buffer> attached;  // to the next answer
  };

  Task<> serve(std::shared_ptr<Client> client);
  Task<nlohmann::json> answer(Client& client, const nlohmann::json& request);
  Task<nlohmann::json> open(Client& client, const nlohmann::json& request);
  Task<nlohmann::json> commit(Client& client, const nlohmann::json& request);
  void claim_unnamed(int local_rank, const std::string& program);
  void check_folder(const std::string& name);
  void announce(const Plan& plan);
  void remind_of_writing();

  boost::asio::any_io_executor executor_;
  const job::JobSpec& spec_;
  events::Journal& journal_;
  std::function<void(membership::Note)> send_;
  Holdings holdings_;
  std::optional<std::string> folder_error_;
  bool knows_history_ = false;  // whether the job has made commits
  bool has_named_other_ = false;
  std::shared_ptr<Replication> generation_;
  std::set<std::pair<int, std::string>> unnamed_;  // local ranks and programs that have opened a state with no name
  std::set<std::string> ambiguous_;                // programs that have opened two
  bool has_opened_ = false;
  std::set<std::string> names_;  // of the states that have been used
  std::map<int, Time> waiting_since_;
  std::future<void> writing_;
  net::Alarm reminder_;
  int reminders_ = 0;
};

}  // namespace idistrun::state
