// Horovod's Gloo rendezvous: PUT, GET and DELETE on opaque paths, with one request on each connection.
#pragma once

#include <boost/asio/ip/tcp.hpp>
#include <memory>

namespace idistrun::services {

inline constexpr std::size_t http_store_limit = std::size_t{2} << 30;

// The letters that start those three are no opcodes of PyTorch's store.
constexpr bool starts_http(char first) { return first == 'P' || first == 'G' || first == 'D'; }

class HttpStore {
 public:
  HttpStore();
  void serve(boost::asio::ip::tcp::socket socket);

 private:
  struct Values;
  struct Exchange;

  // A request that outlives its generation finds these gone, and cannot touch the next one's.
  std::shared_ptr<Values> values_;
};

}  // namespace idistrun::services
