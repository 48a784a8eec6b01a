// Serves PMI-1 to one node's workers for one generation, and keeps their keys in the job's store.
//
// A worker either inherits a socket, or its processes connect to a port. A wrapper may run several MPI programs, so
// each rank's n-th connection belongs to the job's n-th world. The store is left alone until a process speaks.
#pragma once

#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rendezvous/services/pmi/loopback_port.hpp"
#include "rendezvous/services/pmi/pmi_protocol.hpp"
#include "rendezvous/services/tcpstore/client.hpp"

namespace idistrun::services {

inline constexpr std::size_t pmi_connections_per_worker = 64;

class PmiServer : public std::enable_shared_from_this<PmiServer> {
 public:
  struct Settings {
    std::vector<int> node_sizes;
    int node_rank = 0;
    std::string random_name;  // node 0's becomes part of each world's
    // Empty if the job has no store. Nobody then gets through MPI_Init.
    std::function<std::shared_ptr<StoreClient>()> connect;
    std::function<bool(boost::asio::ip::tcp::socket& caller)> admits;
  };
  struct Handlers {
    std::function<void()> began;            // this node's first process of a world has called MPI_Init
    std::function<void(int rank)> aborted;  // must kill the worker, in which MPI_Abort may have returned
  };
  struct Fate {
    bool under_way = false;  // it has begun with MPI and not finished
    std::optional<int> abort_code;
  };

  PmiServer(const boost::asio::any_io_executor& executor, Settings settings);

  // Takes over our end of a worker's socket.
  void add(int rank, int descriptor);
  // Opens a port on loopback, and returns it. Throws std::system_error.
  int listen() { return port_.open(); }
  void start(Handlers handlers);

  // One whose MPI_Init still waits for the rest of its world.
  std::optional<int> waiting_rank() const;

  // For a worker that has ended. Counts what it said last, even if the event loop has not got to that yet.
  Fate fate_of(int rank);

  // For when all workers have ended. Must be called, since pending reads keep the server alive.
  void close();

 private:
  // One process's connection.
  struct Peer {
    boost::asio::generic::stream_protocol::socket socket;
    int rank = -1;  // until its greeting
    int world = 0;
    bool is_helper = false;  // of a process that is in MPI itself; it may end as it likes
    bool has_spoken = false;
    std::string input;
    std::string output;
  };
  using PeerPointer = std::shared_ptr<Peer>;
  struct World {
    PmiWorld facts;                      // with no name until every node has begun
    std::shared_ptr<StoreClient> store;  // its own, since a barrier holds up the connection
    std::vector<PeerPointer> peers;
    bool has_begun = false;
    int disconnected = 0;
    int at_barrier = 0;
    long barriers = 0;  // that have opened
  };
  struct Rank {
    Fate fate;
    int worlds = 0;
  };

  int node_size() const { return settings_.node_sizes.at(settings_.node_rank); }
  void admit(LoopbackPort::Socket caller);
  void join(const PeerPointer& peer, int rank);
  void begin(int number);
  void disconnect(const PeerPointer& peer);
  void end(World& world) const;

  // A peer's next request is taken only once its last one has been answered.
  void serve(const PeerPointer& peer);
  static bool receive(Peer& peer);
  PmiRequest take_request(Peer& peer);
  void answer(const PeerPointer& peer, PmiRequest request);
  void reply(const PeerPointer& peer, std::string text);
  void enter_barrier(int number);

  Settings settings_;
  Handlers handlers_;
  LoopbackPort port_;
  std::list<PeerPointer> peers_;
  std::map<int, Rank> ranks_;
  std::map<int, World> worlds_;
};

}  // namespace idistrun::services
