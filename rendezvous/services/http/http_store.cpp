#include "rendezvous/services/http/http_store.hpp"

#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>

#include "rendezvous/services/tcpstore/request.hpp"

namespace idistrun::services {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using boost::system::error_code;

constexpr std::size_t http_store_limit = std::size_t{2} << 30;
constexpr std::chrono::seconds request_timeout{60};

// Horovod's client needs Content-Length, in just this case.
std::string response(const char* status, const std::string& body = {}) {
  return std::string("HTTP/1.1 ") + status + "\r\nContent-Length: " + std::to_string(body.size()) +
         "\r\nConnection: close\r\n\r\n" + body;
}

std::string answer(HttpStore& store, http::request<http::string_body> request) {
  auto& [by_path, used] = store;
  const std::string path(request.target());
  const auto found = by_path.find(path);
  if (request.method() == http::verb::get) {
    return found == by_path.end() ? response("404 Not Found") : response("200 OK", found->second);
  }
  if (request.method() != http::verb::put && request.method() != http::verb::delete_) {
    return response("405 Method Not Allowed");
  }
  if (found != by_path.end()) {
    used -= path.size() + found->second.size() + entry_overhead;
    by_path.erase(found);
  }
  if (request.method() == http::verb::put) {
    const std::size_t cost = path.size() + request.body().size() + entry_overhead;
    if (used + cost > http_store_limit) return response("507 Insufficient Storage");
    used += cost;
    by_path.emplace(path, std::move(request.body()));
  }
  return response("200 OK");
}

struct HttpConnection {
  explicit HttpConnection(asio::ip::tcp::socket accepted)
      : socket(std::move(accepted)), timeout(socket.get_executor(), request_timeout) {
    parser.body_limit(value_limit);
  }

  asio::ip::tcp::socket socket;
  asio::steady_timer timeout;
  boost::beast::flat_buffer buffer{value_limit};
  http::request_parser<http::string_body> parser;
  std::string reply;
};

}  // namespace

void serve_http(asio::ip::tcp::socket socket, const std::weak_ptr<HttpStore>& store) {
  const auto connection = std::make_shared<HttpConnection>(std::move(socket));
  connection->timeout.async_wait([weak = std::weak_ptr(connection)](error_code ignored) {
    if (const auto late = weak.lock()) late->socket.close(ignored);
  });
  const auto reply = [connection, store](error_code error, std::size_t /*size*/) {
    const auto values = store.lock();
    if (error || !values) return;
    connection->reply = answer(*values, connection->parser.release());
    asio::async_write(connection->socket, asio::buffer(connection->reply), [connection](error_code, std::size_t) {});
  };
  http::async_read(connection->socket, connection->buffer, connection->parser, reply);
}

}  // namespace idistrun::services
