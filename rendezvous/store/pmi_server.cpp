#include "rendezvous/store/pmi_server.hpp"

#include <unistd.h>

#include <array>
#include <boost/asio/write.hpp>
#include <utility>

namespace idistrun::store {
namespace {

namespace asio = boost::asio;
using boost::system::error_code;

}  // namespace

PmiServer::PmiServer(asio::any_io_executor executor, std::shared_ptr<Client> store, std::vector<int> node_sizes,
                     int node_rank)
    : executor_(std::move(executor)), store_(std::move(store)), world_{std::move(node_sizes)}, node_rank_(node_rank) {}

void PmiServer::add(int rank, int descriptor) {
  workers_.emplace(rank, Worker{rank, {executor_, {}, descriptor}}).first->second.socket.non_blocking(true);
}

void PmiServer::start(const std::string& random_name, std::function<void(int rank)> aborted) {
  aborted_ = std::move(aborted);
  if (node_rank_ == 0) store_->set("pmi_name", random_name);
  store_->barrier("pmi_named", static_cast<int>(world_.node_sizes.size()), [this] {
    store_->get("pmi_name", [this](const std::string& name) {
      world_.name = name;
      for (auto& [_, worker] : workers_) serve(worker);
    });
  });
}

PmiServer::Fate PmiServer::fate_of(int rank) {
  Worker& worker = workers_.at(rank);
  take_request(worker);
  return worker.fate;
}

void PmiServer::close() {
  error_code ignored;
  for (auto& [_, worker] : workers_) worker.socket.close(ignored);
  std::exchange(store_, nullptr)->close();
  if (world_.name.empty()) return;
  for (const std::string& path : mpich_segments(world_.name, node_rank_)) unlink(path.c_str());
}

void PmiServer::serve(Worker& worker) {
  if (!store_) return;
  if (auto request = take_request(worker)) return answer(worker, std::move(*request));
  if (!worker.socket.is_open()) return;
  worker.socket.async_wait(asio::socket_base::wait_read,
                           [self = shared_from_this(), &worker](error_code /*error*/) { self->serve(worker); });
}

std::optional<PmiRequest> PmiServer::take_request(Worker& worker) const {
  while (worker.input.find('\n') == std::string::npos) {
    std::array<char, 2048> buffer;
    error_code error;
    worker.input.append(buffer.data(), worker.socket.read_some(asio::buffer(buffer), error));
    if (error == asio::error::would_block) return std::nullopt;
    if (error || worker.input.size() > pmi_line_limit) {
      worker.input.clear();
      worker.socket.close(error);
      return std::nullopt;
    }
  }
  const std::size_t end = worker.input.find('\n');
  PmiRequest request = read_pmi(std::string_view(worker.input).substr(0, end), world_);
  worker.input.erase(0, end + 1);
  if (request.kind == PmiRequest::Kind::init) worker.fate.under_way = true;
  if (request.kind == PmiRequest::Kind::finalize) worker.fate.under_way = false;
  if (request.kind == PmiRequest::Kind::abort && !worker.fate.abort_code) worker.fate.abort_code = request.code;
  return request;
}

void PmiServer::answer(Worker& worker, PmiRequest request) {
  using Kind = PmiRequest::Kind;
  switch (request.kind) {
    case Kind::junk:
      return worker.socket.close();
    case Kind::abort:
      return aborted_(worker.rank);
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
    case Kind::other:
      break;
  }
  reply(worker, std::move(request.reply));
}

void PmiServer::reply(Worker& worker, std::string text) {
  worker.output = std::move(text);
  asio::async_write(worker.socket, asio::buffer(worker.output),
                    [self = shared_from_this(), &worker](error_code error, std::size_t /*size*/) {
                      if (!error) self->serve(worker);
                    });
}

// This node's puts are ahead of it on the same connection, so all nodes' are in the store when it opens.
void PmiServer::enter_barrier() {
  if (++at_barrier_ < world_.node_sizes.at(node_rank_)) return;
  at_barrier_ = 0;
  store_->barrier("pmi_barrier/" + std::to_string(barriers_++), static_cast<int>(world_.node_sizes.size()), [this] {
    for (auto& [_, worker] : workers_) reply(worker, std::string(pmi_barrier_reply));
  });
}

}  // namespace idistrun::store
