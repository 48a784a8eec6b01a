// Serves one generation's store on connections that someone else has accepted and vetted.
#pragma once

#include <boost/asio/ip/tcp.hpp>
#include <functional>
#include <memory>
#include <string>
#include <unordered_map>

#include "rendezvous/services/http/http_store.hpp"
#include "rendezvous/services/tcpstore/key_store.hpp"

namespace idistrun::services {

class StoreServer {
 public:
  // `warn` hears of the first request that a real client made and the store could not serve.
  explicit StoreServer(std::function<void(const std::string&)> warn) : warn_(std::move(warn)) {}
  StoreServer(const StoreServer&) = delete;
  StoreServer& operator=(const StoreServer&) = delete;
  ~StoreServer();

  // The client's first byte must have arrived.
  void serve(boost::asio::ip::tcp::socket socket);

 private:
  class Connection;

  void deliver();

  std::function<void(const std::string&)> warn_;
  KeyStore keys_;
  std::shared_ptr<HttpStore> http_ = std::make_shared<HttpStore>();
  std::vector<StoreReply> replies_;
  ClientId next_client_ = 0;
  std::unordered_map<ClientId, std::shared_ptr<Connection>> connections_;
};

}  // namespace idistrun::services
