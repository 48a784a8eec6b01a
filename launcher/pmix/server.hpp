// Serves PMIx, by which Open MPI finds its ranks, to one node's workers for one generation.
//
// Nobody can tell beforehand whether a worker will load Open MPI, so until one calls, this is only a port. The first
// caller shows which libpmix it has, and a helper is started with that. A wrapper may run several MPI programs in turn,
// so each rank's n-th connection belongs to the job's n-th world, which has a helper of its own.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "launcher/pmix/client.hpp"
#include "launcher/pmix/helper_link.hpp"
#include "rendezvous/services/pmi/pmi_server.hpp"

namespace idistrun::pmix {

class Server : public std::enable_shared_from_this<Server> {
 public:
  // Empty if the job has no store. Nobody then gets through MPI_Init.
  using Connect = std::function<std::shared_ptr<services::StoreClient>()>;
  using Fate = services::PmiServer::Fate;
  // None may call back into the server.
  struct Handlers {
    std::function<void()> began;  // as for PMI-1
    std::function<void(int rank)> aborted;
    std::function<void(int rank, const std::string& text)> logged;
    std::function<void(int rank, const std::string& what)> failed;  // the rank waits until it is stopped
  };

  Server(const boost::asio::any_io_executor& executor, Layout layout, Connect connect);

  // Opens a port on loopback, and returns it. Throws std::system_error.
  int listen() { return port_.open(); }
  void start(Handlers handlers);

  // One whose MPI_Init still waits for the rest of its world.
  std::optional<int> waiting_rank() const;

  // For a worker that has ended. Counts what it said last, even if the event loop has not got to that yet.
  Fate fate_of(int rank);

  // For when all workers have ended. From now on, no helper waits for ranks that have not called.
  void wind_down();

  // Removes the folder. Must be called, since pending reads keep the server alive.
  void close();

 private:
  using ClientPointer = std::shared_ptr<Client>;
  struct World {
    std::shared_ptr<HelperLink> helper;
    std::optional<Message> ready;
    std::shared_ptr<services::StoreClient> store;  // its own, since a barrier holds up the connection
    std::map<int, ClientPointer> clients;          // by rank, also those that have closed
    int fences = 0;                                // that have begun
    bool has_met = false;                          // all nodes, in a fence
  };
  struct Rank {
    Fate fate;
    ClientPointer client;  // the newest
    int world = -1;
  };

  void admit(Client::Socket socket);
  void on_dropped(const ClientPointer& client);
  void forget(const ClientPointer& client);
  void join(const ClientPointer& client, int rank, std::uint64_t inode);
  void remove_segment(int rank) const;
  void begin(int number, std::uint64_t inode);
  void hear(int number, const Message& message);
  void enter_fence(int number, const std::string& data);
  static void pass_through(World& world);
  void catch_up();
  void fail(int number, const std::string& reason);
  void end_finished_worlds();
  void end(const World& world);

  Layout layout_;
  Connect connect_;
  Handlers handlers_;
  services::LoopbackPort port_;
  std::set<ClientPointer> clients_;  // that are open
  std::map<int, Rank> ranks_;
  std::map<int, World> worlds_;
  bool has_folder_ = false;
  bool is_winding_down_ = false;
};

}  // namespace idistrun::pmix
