#include "rendezvous/registry/http_client.hpp"

#include <fmt/format.h>

#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>

#include "runtime/base/loopback.hpp"

namespace idistrun::registry {
namespace {

namespace http = boost::beast::http;

constexpr std::size_t reply_limit = 2 * entry_limit;

// A ByteStream as Beast's SyncReadStream.
struct ReplyReader {
  std::size_t read_some(const auto& buffers) {
    const boost::asio::mutable_buffer buffer = *boost::asio::buffer_sequence_begin(buffers);
    return stream.receive({static_cast<char*>(buffer.data()), buffer.size()}, deadline);
  }
  std::size_t read_some(const auto& buffers, boost::system::error_code& error) {
    const std::size_t size = read_some(buffers);
    error = size == 0 ? boost::asio::error::eof : boost::system::error_code();
    return size;
  }

  ByteStream& stream;
  Clock::time_point deadline;
};

}  // namespace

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
      return round_trip(text, deadline);
    } catch (const RegistryError&) {
      // The server may have closed the connection while it was idle.
      if (Clock::now() >= deadline) throw;
    }
  }
  return round_trip(text, deadline);
}

HttpReply HttpClient::round_trip(const std::string& request, Clock::time_point deadline) {
  // It is kept only after a whole reply.
  std::unique_ptr<ByteStream> connection = std::move(connection_);
  if (!connection) connection = tls_ ? connect_tls(host_, port_, *tls_, deadline) : connect_tcp(host_, port_, deadline);
  own_address_ = idist::is_loopback(connection->own_address()) ? "" : connection->own_address();
  connection->send(request, deadline);

  ReplyReader reader{*connection, deadline};
  boost::beast::flat_buffer buffer(reply_limit);
  http::response_parser<http::string_body> parser;
  parser.body_limit(reply_limit);
  boost::system::error_code error;
  http::read(reader, buffer, parser, error);
  const std::string hint = tls_ ? "" : "; if it serves TLS, give --rdzv-conf protocol=https";
  if (error == http::error::end_of_stream || error == http::error::partial_message) {
    throw RegistryError("it closed the connection" + hint);
  }
  if (error) throw RegistryError("it does not answer in HTTP, so it is not etcd's client port" + hint, true);
  if (parser.keep_alive()) connection_ = std::move(connection);
  return {parser.get().result_int(), std::move(parser.get().body())};
}

}  // namespace idistrun::registry
