// Serves PMI-1 to one node's workers for one generation, and keeps their keys in the job's store.
#pragma once

#include <boost/asio/local/stream_protocol.hpp>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "rendezvous/store/client.hpp"

namespace idistrun::store {

class PmiServer : public std::enable_shared_from_this<PmiServer> {
 public:
  PmiServer(boost::asio::any_io_executor executor, std::shared_ptr<Client> store, std::vector<int> node_sizes,
            int node_rank);

  // Takes over our end of a worker's socket.
  void serve(int rank, int descriptor);

  // Whether the worker has begun with MPI and not finished.
  bool is_under_way(int rank) const;

  // Must be called, since pending reads keep the server alive.
  void close();

 private:
  struct Worker {
    boost::asio::local::stream_protocol::socket socket;
    std::string input;
    std::string output;
    bool under_way = false;
  };

  // A worker's next line is read only once its last one has been answered.
  void read(Worker& worker);
  void answer(Worker& worker, const std::string& line);
  void reply(Worker& worker, std::string text);
  void enter_barrier();

  boost::asio::any_io_executor executor_;
  std::shared_ptr<Client> store_;
  std::vector<int> node_sizes_;
  int local_size_;
  std::map<int, Worker> workers_;
  int at_barrier_ = 0;
  long barriers_ = 0;
};

}  // namespace idistrun::store
