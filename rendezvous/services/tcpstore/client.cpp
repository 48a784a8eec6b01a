#include "rendezvous/services/tcpstore/client.hpp"

#include <boost/asio/read.hpp>
#include <boost/asio/write.hpp>
#include <utility>

#include "rendezvous/services/tcpstore/request.hpp"

namespace idistrun::services {
namespace {

namespace asio = boost::asio;
using boost::system::error_code;

std::string opening(StoreOp op, const std::string& key) { return bytes_of(op) + blob(key); }

}  // namespace

std::shared_ptr<StoreClient> StoreClient::connect(const asio::any_io_executor& executor, const std::string& address,
                                                  int port, Failed failed) {
  auto client = std::make_shared<StoreClient>(executor);
  client->pending_.push_back({std::string(validation)});
  const asio::ip::tcp::endpoint endpoint(asio::ip::make_address(address), static_cast<asio::ip::port_type>(port));
  client->socket_.async_connect(endpoint, [client, failed = std::move(failed)](error_code error) {
    if (error == asio::error::operation_aborted || (!error && !client->socket_.is_open())) return;
    if (error) return failed("cannot reach the job's store: " + error.message());
    client->socket_.set_option(asio::ip::tcp::no_delay(true), error);
    client->send();
  });
  return client;
}

void StoreClient::set(const std::string& key, const std::string& value) {
  enqueue({opening(StoreOp::set, key) + blob(value)});
}

void StoreClient::append(const std::string& key, const std::string& value) {
  enqueue({opening(StoreOp::append, key) + blob(value)});
}

void StoreClient::get(const std::string& key, std::function<void(const std::string&)> done) {
  enqueue({opening(StoreOp::get, key), sizeof(std::uint64_t), true, std::move(done)});
}

void StoreClient::barrier(const std::string& key, int size, std::function<void()> done) {
  enqueue({opening(StoreOp::barrier, key) + bytes_of<std::int64_t>(size), 1, false,
           [done = std::move(done)](const std::string& /*reply*/) { done(); }});
}

void StoreClient::close() {
  error_code ignored;
  socket_.close(ignored);
}

void StoreClient::enqueue(PendingRequest request) {
  pending_.push_back(std::move(request));
  if (pending_.size() == 1) send();
}

void StoreClient::send() {
  asio::async_write(socket_, asio::buffer(pending_.front().request),
                    [self = shared_from_this()](error_code error, std::size_t /*size*/) {
                      if (!error) self->receive();
                    });
}

void StoreClient::receive() {
  reply_.resize(pending_.front().reply_size);
  asio::async_read(socket_, asio::buffer(reply_), [this, self = shared_from_this()](error_code error, std::size_t) {
    if (error || !socket_.is_open()) return;
    if (PendingRequest& request = pending_.front(); std::exchange(request.reply_is_length, false)) {
      request.reply_size = idist::value_at<std::uint64_t>(reply_.data());
      return request.reply_size > value_limit ? close() : receive();
    }
    const auto done = std::move(pending_.front().done);
    pending_.pop_front();
    if (!pending_.empty()) send();
    if (done) done(reply_);
  });
}

}  // namespace idistrun::services
