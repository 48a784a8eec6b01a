// Serves PMI-1 to one node's workers for one generation, and keeps their keys in the job's store.
#pragma once

#include <boost/asio/local/stream_protocol.hpp>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rendezvous/store/client.hpp"
#include "rendezvous/store/pmi_protocol.hpp"

namespace idistrun::store {

class PmiServer : public std::enable_shared_from_this<PmiServer> {
 public:
  struct Fate {
    bool under_way = false;  // it has begun with MPI and not finished
    std::optional<int> abort_code;
  };

  PmiServer(boost::asio::any_io_executor executor, std::shared_ptr<Client> store, std::vector<int> node_sizes,
            int node_rank);

  // Takes over our end of a worker's socket.
  void add(int rank, int descriptor);

  // Node 0's `random_name` becomes the world's. `aborted` must kill the worker, in which MPI_Abort may have returned.
  void start(const std::string& random_name, std::function<void(int rank)> aborted);

  // For a worker that has ended. Counts what it said last, even if the event loop has not got to that yet.
  Fate fate_of(int rank);

  // For when all workers have ended. Must be called, since pending reads keep the server alive.
  void close();

 private:
  struct Worker {
    int rank;
    boost::asio::local::stream_protocol::socket socket;
    std::string input;
    std::string output;
    Fate fate;
  };

  // A worker's next line is taken only once its last one has been answered.
  void serve(Worker& worker);
  std::optional<PmiRequest> take_request(Worker& worker) const;
  void answer(Worker& worker, PmiRequest request);
  void reply(Worker& worker, std::string text);
  void enter_barrier();

  boost::asio::any_io_executor executor_;
  std::shared_ptr<Client> store_;
  PmiWorld world_;
  int node_rank_;
  std::function<void(int rank)> aborted_;
  std::map<int, Worker> workers_;
  int at_barrier_ = 0;
  long barriers_ = 0;
};

}  // namespace idistrun::store
