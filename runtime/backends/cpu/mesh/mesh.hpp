// A member's links to the others of its group, each made when it is first asked for. A thread of its own takes the
// calls, so they are answered whatever the member is doing. It also spreads the news of a failure, and tells whoever
// asks whom this member waits for. Safe from any thread.
//
// A caller must know the secret of the member that it calls, and is answered with another, so each end knows that the
// other belongs to the group. Whoever takes the port of a dead member learns nothing that a living one accepts.
#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "runtime/backends/cpu/mesh/link.hpp"
#include "runtime/backends/cpu/mesh/topology.hpp"

namespace idist::detail::shm {

// Two members have a link for each of the first three, so that none holds up another. The others are single calls.
enum class Lane : std::uint8_t { Collectives, Verdicts, Messages, Inquiry, Notice };

using Secret = std::array<std::uint64_t, 2>;

// How to reach a member. Ranks exchange it as plain bytes.
struct Contact {
  Secret name;  // of its Unix socket, which anybody can see
  Secret call;
  Secret answer;
  TcpAddress address;
};

// Where a member takes calls.
struct Listeners {
  // It listens on `network` only if the group has several nodes.
  Listeners(const Topology& topology, int own, const Network& network);

  Contact contact{};
  std::array<Socket, 2> sockets;  // for its own node, and for the others
};

// Why a group's collectives have failed. It travels as plain bytes.
struct Failure {
  static constexpr std::uint64_t none = UINT64_MAX;

  std::uint64_t call = none;  // Earlier ones may still finish.
  bool is_timeout = false;
  std::array<char, 400> text{};

  static Failure of(std::uint64_t call, const std::exception& error);
  [[noreturn]] void raise() const;
};

class Mesh {
 public:
  static constexpr int nobody = -1;

  // `ranks` name the members in messages.
  Mesh(Topology topology, std::vector<int> ranks, int own, Listeners listeners, std::vector<Contact> contacts);
  ~Mesh();

  const Topology& topology() const { return topology_; }
  int own() const { return own_; }
  int rank_of(int member) const { return ranks_[member]; }

  // Null until it is connected. It lives as long as the mesh. Throws if the peer cannot be reached.
  Link* link(int peer, Lane lane);
  // The members on other nodes to which that link is connected.
  std::vector<int> remote_peers(Lane lane);
  // Rings when a link of that lane is connected or cannot be, and when the group fails.
  const Bell& bell(Lane lane) const { return bells_[lane == Lane::Messages ? 1 : 0]; }

  // The first one that this member has had or heard of.
  Failure failure();
  // Its call, to be read without a lock.
  std::atomic<std::uint64_t> failed_call = Failure::none;
  // Tells the members that this one is linked to, who pass it on. Waits briefly, since the process may be about to end.
  void fail(const Failure& failure);
  // Goes from `peer` to the member that it waits for, and so on, to one that waits for nobody or does not answer.
  int find_straggler(int peer);

  // For find_straggler() on other members: whom this one sleeps for.
  std::atomic<int> awaited = nobody;

 private:
  using Clock = std::chrono::steady_clock;

  // What a caller says, and is answered with.
  struct Greeting {
    Secret secret;
    int member;
    Lane lane;
    bool is_declined;
    int awaited;
    Failure failure;
  };
  struct Handshake {
    Socket socket;      // Empty while a call waits to be made, or made again.
    int peer = nobody;  // if this member is the one that is called
    Lane lane{};
    Clock::time_point dial_at{};
    bool has_greeted = false;
    std::string heard{};
    Descriptor memory{};  // of a link within the node
    bool is_local = false;
  };
  struct Route {
    std::unique_ptr<Link> link;
    bool is_dialing = false;
    std::exception_ptr error;
  };

  void serve();
  void advance();
  void accept_calls();
  void start_call(int peer, Lane lane);
  // These return whether the handshake is over.
  bool advance_call(Handshake& call);
  bool advance_answer(Handshake& call);
  bool on_call_failed(Handshake& call, int problem);
  enum class Heard { Part, All, End };
  static Heard listen_to(Handshake& call);
  bool greet(const Handshake& call, const Secret& secret, bool is_declined = false) const;
  void establish(Handshake& call, int peer, bool has_dialed);
  void learn(const Failure& failure);

  Topology topology_;
  std::vector<int> ranks_;
  int own_;
  std::vector<Contact> contacts_;
  std::array<Bell, 2> bells_;
  Bell work_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::array<Socket, 2> listeners_;
  std::map<std::pair<int, Lane>, Route> routes_;
  std::list<Handshake> outgoing_;
  std::list<Handshake> incoming_;
  std::map<int, Greeting> answers_;  // to inquiries
  Failure failure_;
  bool is_closing_ = false;
  std::thread thread_;
};

}  // namespace idist::detail::shm
