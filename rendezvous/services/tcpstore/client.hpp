// The agent's own connection to the generation's store, for what the nodes must tell each other on their workers'
// behalf.
#pragma once

#include <boost/asio/ip/tcp.hpp>
#include <deque>
#include <functional>
#include <memory>
#include <string>

namespace idistrun::services {

// Requests take effect in the order in which they are made. No handler is called from inside a call, or after close().
class StoreClient : public std::enable_shared_from_this<StoreClient> {
 public:
  using Failed = std::function<void(const std::string& reason)>;

  // `failed` hears only of a store that cannot be reached. One that goes away means that the job is ending.
  static std::shared_ptr<StoreClient> connect(const boost::asio::any_io_executor& executor, const std::string& address,
                                              int port, Failed failed);
  explicit StoreClient(const boost::asio::any_io_executor& executor) : socket_(executor) {}

  void set(const std::string& key, const std::string& value);
  void append(const std::string& key, const std::string& value);
  // The value is empty if there is none.
  void get(const std::string& key, std::function<void(const std::string& value)> done);
  void barrier(const std::string& key, int size, std::function<void()> done);
  void close();

 private:
  struct PendingRequest {
    std::string request;
    std::size_t reply_size = 0;
    bool reply_is_length = false;  // of what follows it
    std::function<void(const std::string&)> done;
  };

  void enqueue(PendingRequest request);
  void send();
  void receive();

  boost::asio::ip::tcp::socket socket_;
  std::deque<PendingRequest> pending_;  // the first is under way
  std::string reply_;
};

}  // namespace idistrun::services
