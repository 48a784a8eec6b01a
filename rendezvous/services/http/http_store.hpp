// Horovod's Gloo rendezvous: PUT, GET and DELETE on opaque paths, with one request on each connection.
#pragma once

#include <boost/asio/ip/tcp.hpp>
#include <memory>
#include <string>
#include <unordered_map>

namespace idistrun::services {

// The letters that start those three are no opcodes of PyTorch's store.
constexpr bool starts_http(char first) { return first == 'P' || first == 'G' || first == 'D'; }

struct HttpStore {
  std::unordered_map<std::string, std::string> by_path;
  std::size_t used = 0;
};

// A request that outlives its generation finds the store gone, and cannot touch the next one's.
void serve_http(boost::asio::ip::tcp::socket socket, const std::weak_ptr<HttpStore>& store);

}  // namespace idistrun::services
