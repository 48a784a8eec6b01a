#include "rendezvous/store/pmi_server.hpp"

#include <boost/asio/read_until.hpp>
#include <boost/asio/write.hpp>
#include <utility>

#include "rendezvous/store/pmi_protocol.hpp"

namespace idistrun::store {
namespace {

namespace asio = boost::asio;
using boost::system::error_code;

}  // namespace

PmiServer::PmiServer(asio::any_io_executor executor, std::shared_ptr<Client> store, std::vector<int> node_sizes,
                     int node_rank)
    : executor_(std::move(executor)),
      store_(std::move(store)),
      node_sizes_(std::move(node_sizes)),
      local_size_(node_sizes_.at(node_rank)) {}

void PmiServer::serve(int rank, int descriptor) {
  read(workers_.emplace(rank, Worker{{executor_, {}, descriptor}}).first->second);
}

bool PmiServer::is_under_way(int rank) const { return workers_.at(rank).under_way; }

void PmiServer::close() {
  error_code ignored;
  for (auto& [_, worker] : workers_) worker.socket.close(ignored);
  std::exchange(store_, nullptr)->close();
}

void PmiServer::read(Worker& worker) {
  asio::async_read_until(worker.socket, asio::dynamic_buffer(worker.input, pmi_line_limit), '\n',
                         [this, self = shared_from_this(), &worker](error_code error, std::size_t size) {
                           if (error || !store_) return static_cast<void>(worker.socket.close(error));
                           const std::string line = worker.input.substr(0, size - 1);
                           worker.input.erase(0, size);
                           answer(worker, line);
                         });
}

void PmiServer::answer(Worker& worker, const std::string& line) {
  using Kind = PmiRequest::Kind;
  PmiRequest request = read_pmi(line, node_sizes_);
  switch (request.kind) {
    case Kind::abort:
      // MPICH goes on to exit with the code that it was given, and is then blamed like any other worker.
      return worker.socket.close();
    case Kind::barrier:
      return enter_barrier();
    case Kind::get:
      return store_->get("pmi/" + request.key, [this, &worker](const std::string& stored) {
        const std::string value = stored.substr(stored.empty() ? 0 : 1);
        reply(worker, pmi_get_reply(stored.empty() ? nullptr : &value));
      });
    case Kind::put:
      store_->set("pmi/" + request.key, "=" + request.value);  // so that an empty value differs from none
      break;
    case Kind::init:
    case Kind::finalize:
      worker.under_way = request.kind == Kind::init;
      break;
    case Kind::other:
      break;
  }
  reply(worker, std::move(request.reply));
}

void PmiServer::reply(Worker& worker, std::string text) {
  worker.output = std::move(text);
  asio::async_write(worker.socket, asio::buffer(worker.output),
                    [self = shared_from_this(), &worker](error_code error, std::size_t /*size*/) {
                      if (!error) self->read(worker);
                    });
}

// This node's puts are ahead of it on the same connection, so all nodes' are in the store when it opens.
void PmiServer::enter_barrier() {
  if (++at_barrier_ < local_size_) return;
  at_barrier_ = 0;
  store_->barrier("pmi_barrier/" + std::to_string(barriers_++), static_cast<int>(node_sizes_.size()), [this] {
    for (auto& [_, worker] : workers_) reply(worker, std::string(pmi_barrier_reply));
  });
}

}  // namespace idistrun::store
