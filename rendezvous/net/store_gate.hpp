// Lets only the owner's processes through to the store, whose protocols have no authentication of their own.
//
// The kernel knows whose a socket of this machine is. For a client on another machine, the agent there asks its kernel
// and vouches. Agents say this in notes, which can be lost, so a question is repeated until it is answered.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "rendezvous/net/alarm.hpp"
#include "rendezvous/net/framed_socket.hpp"
#include "rendezvous/net/socket_owner.hpp"
#include "rendezvous/protocol/notes.hpp"

namespace idistrun::net {

// Must live as long as the event loop runs.
class StoreGate {
 public:
  struct Settings {
    bool trusts_network = false;
    std::vector<std::string> networks;  // whose machines may call, unless they are the job's nodes
  };
  using Address = std::pair<std::string, int>;  // a literal, and a port
  struct Handlers {
    std::function<void(Socket socket)> admit;
    std::function<void(membership::Note)> send;
    std::function<void(const std::string& text)> warn;
  };

  StoreGate(const boost::asio::any_io_executor& executor, Settings settings, Handlers handlers);

  void begin_generation(int node_count);
  // Spares the other nodes the questions about that address.
  void note_node(int node_rank, const std::string& address) { node_at_[address] = node_rank; }
  // What this node's workers send to `called` arrives at `reached`, as with a service's address.
  void note_forwarding(const Address& called, const Address& reached);

  void accept(Socket socket);
  void hear(const membership::Note& note);
  void close();

 private:
  using Ticket = std::uint64_t;
  struct Caller {
    Socket socket;
    Ends ends;
    std::optional<int> node;    // that is asked alone, at first
    std::set<int> denials;      // by node rank
    bool is_on_a_node = false;  // by that node's own word
    bool is_due = true;         // to be asked about
  };

  bool is_ours(const Ends& ends) const;
  void ask_soon();
  void ask();
  void repeat();
  void answer(int node_rank, const membership::OwnerRequest& request) const;
  void weigh(int node_rank, const membership::OwnerResponse& response);
  void refuse(Caller& caller);

  boost::asio::any_io_executor executor_;
  Settings settings_;
  Handlers handlers_;
  Alarm alarm_;
  int node_count_ = 0;  // while there is a store
  std::optional<Ends> forwarding_;
  std::map<std::string, int> node_at_;
  std::map<Ticket, Caller> callers_;
  Ticket next_ticket_ = 0;
  bool is_asking_ = false;
  bool will_repeat_ = false;
  bool has_warned_ = false;
};

}  // namespace idistrun::net
