// One generation's work with the other nodes: agreeing on what to go on from, fetching parts, and having commits count.
//
// Nothing happens until some worker needs it. Then each node opens a port. Node 0 tells the others of its own, and of a
// token without which no port answers. They call it, and each calls the next node, to which it copies its ranks' parts.
#pragma once

#include <boost/asio/steady_timer.hpp>
#include <functional>
#include <set>

#include "launcher/job/worker.hpp"
#include "launcher/state/arbiter.hpp"
#include "launcher/state/holdings.hpp"
#include "launcher/state/link.hpp"
#include "rendezvous/net/alarm.hpp"
#include "rendezvous/protocol/notes.hpp"

namespace idistrun::state {

// No commit can count any more in this generation.
struct RankLost : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Replication : public std::enable_shared_from_this<Replication> {
 public:
  struct Settings {
    job::RankAssignment assignment;
    std::string own_address;
    std::string stated_address;  // --local-addr
    bool is_newcomer = false;
    std::function<void(membership::Note)> send;
    std::function<void(const Plan&)> planned;
  };

  // What one rank has written into the next commit.
  struct Made {
    int rank = 0;
    std::int64_t step = 0;
    std::int64_t own_size = 0;
    std::int64_t shared_size = 0;
    std::int64_t fingerprint = 0;
    std::string error;
  };

  Replication(const boost::asio::any_io_executor& executor, Holdings& holdings, Settings settings);

  const job::RankAssignment& assignment() const { return settings_.assignment; }
  void join();
  void hear(const membership::Note& note);
  void note_exit(int rank);
  // From then on it leaves the holdings alone.
  void close();

  // These throw RankLost, or std::runtime_error. The others must follow the first.
  Task<const Plan*> plan();
  Task<Part> read(std::string name, std::int64_t part);
  Task<Vote> commit(std::string name, Made made);

 private:
  struct Round {
    std::set<int> ranks;  // that have made it
    int unstored = 0;     // copies
    std::optional<Vote> sum;
    std::optional<Vote> last_verdict;
  };

  void call_again();
  void listen();
  void tell_arbiter(const Message& message);
  void obey(const Message& message);
  void vote_if_ready(const std::string& name);
  void fail(const std::string& reason);
  Task<> wait_until(std::function<bool()> condition);
  void notify() { changed_.cancel(); }

  // Runs it while this lives. If it throws, `peer` is lost, unless that is empty.
  void start(Task<> task, std::string peer);
  std::shared_ptr<Link> new_link(boost::asio::ip::tcp::socket socket);
  Task<std::shared_ptr<Link>> call(Address address);
  Task<> accept();
  Task<> serve(std::shared_ptr<Link> link);
  Task<> follow_arbiter(Address address);
  Task<> copy_to_next_node();
  Task<> replace_copies(CommitFacts commit);
  Task<> store(std::shared_ptr<Link> link, Put put);
  Task<> hand_out(std::shared_ptr<Link> link, Get get);
  Task<Part> fetch(CommitFacts commit, std::int64_t part);
  Task<Part> held_part(CommitFacts commit, std::int64_t part);

  boost::asio::any_io_executor executor_;
  Holdings& holdings_;
  Settings settings_;
  boost::asio::steady_timer changed_;
  net::Alarm alarm_;
  boost::asio::ip::tcp::acceptor acceptor_;
  Address address_;
  std::string token_;
  std::vector<std::weak_ptr<Link>> links_;
  std::deque<std::weak_ptr<Link>> strangers_;  // that have not shown the token
  std::optional<Arbiter> arbiter_;
  std::vector<std::shared_ptr<Link>> members_;  // of the arbiter
  std::shared_ptr<Link> to_arbiter_, to_next_node_;
  std::optional<Plan> plan_;
  std::map<std::string, Round> rounds_;
  std::set<std::pair<std::string, std::int64_t>> fetching_;
  std::optional<std::string> failure_;
  std::optional<std::string> gone_;
  std::optional<int> exited_rank_;
  bool has_joined_ = false;
  bool is_closed_ = false;
};

}  // namespace idistrun::state
