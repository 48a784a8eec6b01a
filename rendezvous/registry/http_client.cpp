#include "rendezvous/registry/http_client.hpp"

#include <fmt/format.h>

#include <array>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>

namespace idistrun::registry {

namespace http = boost::beast::http;

HttpClient::HttpClient(std::string host, int port, std::optional<TlsFiles> tls)
    : host_(std::move(host)), port_(port), tls_(std::move(tls)) {}

std::string HttpClient::name() const {
  return fmt::format("{}:{}", host_.find(':') == std::string::npos ? host_ : "[" + host_ + "]", port_);
}

HttpReply HttpClient::request(const std::string& path, const std::string& body, bool may_repeat,
                              Clock::time_point deadline) {
  const std::string text =
      fmt::format("{} {} HTTP/1.1\r\nHost: {}\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{}",
                  body.empty() ? "GET" : "POST", path, name(), body.size(), body);
  if (connection_ && may_repeat) {
    try {
      return converse(text, deadline);
    } catch (const Failure&) {
      // The server may have closed the connection while it was idle.
      if (Clock::now() >= deadline) throw;
    }
  }
  return converse(text, deadline);
}

HttpReply HttpClient::converse(const std::string& request, Clock::time_point deadline) {
  auto connection = connection_ ? std::move(connection_) : std::make_unique<Connection>(host_, port_, tls_, deadline);
  own_address_ = connection->own_address();
  connection->send(request, deadline);

  http::response_parser<http::string_body> parser;
  parser.body_limit(reply_limit);
  parser.eager(true);
  const char* hint = tls_ ? "" : "; if it serves TLS, give --rdzv-conf protocol=https";
  std::array<char, 16384> buffer{};
  for (std::string unread; !parser.is_done();) {
    if (Clock::now() > deadline + std::chrono::seconds(1)) throw Failure("its answer does not end");
    const std::size_t size = connection->receive(buffer, deadline);
    if (size == 0 && !(parser.is_header_done() && parser.need_eof())) {
      throw Failure(fmt::format("it closed the connection{}", hint));
    }
    boost::system::error_code error;
    unread.append(buffer.data(), size);
    if (size == 0) parser.put_eof(error);
    while (!unread.empty() && !error && !parser.is_done())
      unread.erase(0, parser.put(boost::asio::buffer(unread), error));
    if ((error && error != http::error::need_more) || unread.size() > reply_limit) {
      throw Failure(fmt::format("it does not answer in HTTP, so it is not etcd's client port{}", hint), true);
    }
  }
  if (parser.keep_alive()) connection_ = std::move(connection);
  return {parser.get().result_int(), std::move(parser.get().body())};
}

}  // namespace idistrun::registry
