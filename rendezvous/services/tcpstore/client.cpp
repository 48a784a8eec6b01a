#include "rendezvous/services/tcpstore/client.hpp"

#include <boost/asio/read.hpp>
#include <boost/asio/write.hpp>
#include <utility>

#include "rendezvous/services/tcpstore/request.hpp"

namespace idistrun::services {
namespace {

namespace asio = boost::asio;
using boost::system::error_code;

std::string opening(Op op, const std::string& key) { return bytes_of(op) + blob(key); }

}  // namespace

std::shared_ptr<Client> Client::connect(const asio::any_io_executor& executor, const std::string& address, int port,
                                        Failed failed) {
  auto client = std::make_shared<Client>(executor);
  client->calls_.push_back({std::string(validation)});
  const asio::ip::tcp::endpoint endpoint(asio::ip::make_address(address), static_cast<asio::ip::port_type>(port));
  client->socket_.async_connect(endpoint, [client, failed = std::move(failed)](error_code error) {
    if (error == asio::error::operation_aborted || (!error && !client->socket_.is_open())) return;
    if (error) return failed("cannot reach the job's store: " + error.message());
    client->socket_.set_option(asio::ip::tcp::no_delay(true), error);
    client->send();
  });
  return client;
}

void Client::set(const std::string& key, const std::string& value) { enqueue({opening(Op::set, key) + blob(value)}); }

void Client::get(const std::string& key, std::function<void(const std::string&)> done) {
  enqueue({opening(Op::get, key), sizeof(std::uint64_t), true, std::move(done)});
}

void Client::barrier(const std::string& key, int size, std::function<void()> done) {
  enqueue({opening(Op::barrier, key) + bytes_of<std::int64_t>(size), 1, false,
           [done = std::move(done)](const std::string& /*reply*/) { done(); }});
}

void Client::close() {
  error_code ignored;
  socket_.close(ignored);
}

void Client::enqueue(PendingRequest call) {
  calls_.push_back(std::move(call));
  if (calls_.size() == 1) send();
}

void Client::send() {
  asio::async_write(socket_, asio::buffer(calls_.front().request),
                    [self = shared_from_this()](error_code error, std::size_t /*size*/) {
                      if (!error) self->receive();
                    });
}

void Client::receive() {
  reply_.resize(calls_.front().reply_size);
  asio::async_read(socket_, asio::buffer(reply_), [this, self = shared_from_this()](error_code error, std::size_t) {
    if (error || !socket_.is_open()) return;
    if (PendingRequest& call = calls_.front(); std::exchange(call.reply_is_length, false)) {
      std::uint64_t length = 0;
      reply_.copy(reinterpret_cast<char*>(&length), sizeof length);
      call.reply_size = length;
      return length > value_limit ? close() : receive();
    }
    const auto done = std::move(calls_.front().done);
    calls_.pop_front();
    if (!calls_.empty()) send();
    if (done) done(reply_);
  });
}

}  // namespace idistrun::services
