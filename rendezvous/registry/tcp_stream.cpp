// A ByteStream on an Asio socket. Asio's blocking calls have no timeout, so each call runs an event loop of its own.
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/write.hpp>

#include "rendezvous/registry/byte_stream.hpp"

namespace idistrun::registry {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;

class TcpStream final : public ByteStream {
 public:
  TcpStream(const std::string& host, int port, Clock::time_point deadline) {
    const auto found = tcp::resolver(loop_).resolve(host, std::to_string(port), tcp::resolver::numeric_service, error_);
    std::size_t left = found.size();
    for (const auto& each : found) {
      socket_.close(error_);
      socket_.async_connect(each.endpoint(), [this](boost::system::error_code error) { error_ = error; });
      // An address that is silent must leave time for the next.
      wait(--left > 0 ? deadline - (deadline - Clock::now()) / 2 : deadline);
      if (!error_) break;
    }
    if (!error_) own_address_ = socket_.local_endpoint(error_).address().to_string();
    if (error_) throw RegistryError(error_.message());
    socket_.set_option(tcp::no_delay(true), error_);
  }

  void send(std::string_view bytes, Clock::time_point deadline) override {
    asio::async_write(socket_, asio::buffer(bytes), std::bind_front(&TcpStream::complete, this));
    transferred(deadline);
  }

  std::size_t receive(std::span<char> buffer, Clock::time_point deadline) override {
    socket_.async_read_some(asio::buffer(buffer.data(), buffer.size()), std::bind_front(&TcpStream::complete, this));
    return transferred(deadline);
  }

  std::string own_address() const override { return own_address_; }

 private:
  void complete(boost::system::error_code error, std::size_t size) {
    error_ = error;
    size_ = size;
  }

  void wait(Clock::time_point deadline) {
    loop_.restart();
    loop_.run_until(deadline);
    if (loop_.stopped()) return;  // it has run out of work
    socket_.close(error_);
    loop_.run();
    error_ = asio::error::timed_out;
  }

  std::size_t transferred(Clock::time_point deadline) {
    wait(deadline);
    if (!error_ || error_ == asio::error::eof) return size_;
    throw RegistryError(error_ == asio::error::timed_out ? "no answer in time" : error_.message());
  }

  asio::io_context loop_;
  tcp::socket socket_{loop_};
  std::string own_address_;
  boost::system::error_code error_;  // of the last operation
  std::size_t size_ = 0;
};

}  // namespace

std::unique_ptr<ByteStream> connect_tcp(const std::string& host, int port, Clock::time_point deadline) {
  return std::make_unique<TcpStream>(host, port, deadline);
}

}  // namespace idistrun::registry
