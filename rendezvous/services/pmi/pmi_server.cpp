#include "rendezvous/services/pmi/pmi_server.hpp"

#include <fmt/format.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <boost/asio/write.hpp>
#include <numeric>
#include <utility>

namespace idistrun::services {
namespace {

namespace asio = boost::asio;
using boost::system::error_code;
using Kind = PmiRequest::Kind;

std::string key_in(int world, std::string_view name) { return fmt::format("pmi/{}/{}", world, name); }

}  // namespace

PmiServer::PmiServer(const asio::any_io_executor& executor, Settings settings)
    : settings_(std::move(settings)), port_(executor) {
  const auto& sizes = settings_.node_sizes;
  const int first = std::accumulate(sizes.begin(), sizes.begin() + settings_.node_rank, 0);
  for (int rank = first; rank < first + node_size(); ++rank) ranks_.emplace(rank, Rank());
}

void PmiServer::add(int rank, int descriptor) {
  peers_.push_back(std::make_shared<Peer>(Peer{{port_.get_executor(), {AF_UNIX, 0}, descriptor}}));
  peers_.back()->socket.non_blocking(true);
  join(peers_.back(), rank);
}

void PmiServer::start(Handlers handlers) {
  handlers_ = std::move(handlers);
  for (const PeerPointer& peer : std::list(peers_)) serve(peer);
  port_.accept(std::bind_front(&PmiServer::admit, shared_from_this()));
}

void PmiServer::admit(LoopbackPort::Socket caller) {
  if (peers_.size() >= pmi_connections_per_worker * ranks_.size() || !settings_.admits(caller)) return;
  const auto peer = peers_.emplace_back(std::make_shared<Peer>(Peer{std::move(caller)}));
  peer->socket.non_blocking(true);
  serve(peer);
}

void PmiServer::join(const PeerPointer& peer, int rank) {
  peer->rank = rank;
  peer->world = ranks_.at(rank).worlds++;
  peer->is_helper = ranks_.at(rank).fate.under_way;
  worlds_.try_emplace(peer->world, World{{settings_.node_sizes}}).first->second.peers.push_back(peer);
}

// A world's store is closed when the world ends, so its handlers always find that world.
void PmiServer::begin(int number) {
  World& world = worlds_.at(number);
  if (std::exchange(world.has_begun, true)) return;
  if (settings_.connect) {
    world.store = settings_.connect();
    if (settings_.node_rank == 0)
      world.store->set(key_in(number, "name"), settings_.random_name + std::to_string(number));
    world.store->barrier(key_in(number, "named"), static_cast<int>(settings_.node_sizes.size()),
                         [this, &world, number] {
                           world.store->get(key_in(number, "name"), [this, &world](const std::string& name) {
                             world.facts.name = name;
                             for (const PeerPointer& peer : std::vector(world.peers)) {
                               if (peer->has_spoken) serve(peer);
                             }
                           });
                         });
  }
  handlers_.began();
}

std::optional<int> PmiServer::waiting_rank() const {
  for (const auto& [_, world] : worlds_) {
    if (world.barriers > 0 || (!world.facts.name.empty() && world.at_barrier == 0)) continue;
    for (const PeerPointer& peer : world.peers) {
      if (peer->has_spoken && peer->socket.is_open()) return peer->rank;
    }
  }
  return std::nullopt;
}

PmiServer::Fate PmiServer::fate_of(int rank) {
  for (const PeerPointer& peer : peers_) {
    if (peer->rank == rank && receive(*peer)) take_request(*peer);
  }
  return ranks_.at(rank).fate;
}

void PmiServer::disconnect(const PeerPointer& peer) {
  error_code ignored;
  peer->socket.close(ignored);
  if (peers_.remove(peer) == 0 || peer->rank < 0) return;
  World& world = worlds_.at(peer->world);
  if (++world.disconnected < node_size()) return;
  end(world);
  worlds_.erase(peer->world);
}

void PmiServer::end(World& world) const {
  if (world.store) world.store->close();
  if (world.facts.name.empty()) return;
  for (const std::string& path : mpich_segments(world.facts.name, settings_.node_rank)) unlink(path.c_str());
}

void PmiServer::close() {
  port_.close();
  error_code ignored;
  for (const PeerPointer& peer : std::exchange(peers_, {})) peer->socket.close(ignored);
  for (auto& [_, world] : std::exchange(worlds_, {})) end(world);
}

void PmiServer::serve(const PeerPointer& peer) {
  if (!receive(*peer)) {
    if (!peer->socket.is_open()) return disconnect(peer);
    return peer->socket.async_wait(asio::socket_base::wait_read,
                                   [self = shared_from_this(), peer](error_code /*error*/) { self->serve(peer); });
  }
  if (peer->rank >= 0) {
    peer->has_spoken = true;
    if (worlds_.at(peer->world).facts.name.empty()) return begin(peer->world);
  }
  answer(peer, take_request(*peer));
}

// Whether a whole request is there. Closes the socket at its end.
bool PmiServer::receive(Peer& peer) {
  while (peer.socket.is_open() && peer.input.find('\n') == std::string::npos) {
    std::array<char, 2048> buffer;
    error_code error;
    peer.input.append(buffer.data(), peer.socket.read_some(asio::buffer(buffer), error));
    if (error == asio::error::would_block) return false;
    if (error || peer.input.size() > pmi_line_limit) peer.socket.close(error);
  }
  return peer.socket.is_open();
}

PmiRequest PmiServer::take_request(Peer& peer) {
  const std::size_t end = peer.input.find('\n');
  const std::string text = peer.input.substr(0, end);
  peer.input.erase(0, end + 1);
  if (peer.rank < 0) {
    const PmiRequest request = read_pmi(text, {});
    return request.kind == Kind::greeting && ranks_.contains(request.rank) ? request : PmiRequest{Kind::junk};
  }
  PmiRequest request = read_pmi(text, worlds_.at(peer.world).facts);
  Fate& fate = ranks_.at(peer.rank).fate;
  if (request.kind == Kind::greeting) request.kind = Kind::junk;
  if (request.kind == Kind::init && !peer.is_helper) fate.under_way = true;
  if (request.kind == Kind::finalize && !peer.is_helper) fate.under_way = false;
  if (request.kind == Kind::abort && !fate.abort_code) fate.abort_code = request.code;
  return request;
}

void PmiServer::answer(const PeerPointer& peer, PmiRequest request) {
  const std::string key = key_in(peer->world, "key/" + request.key);
  switch (request.kind) {
    case Kind::junk:
      return disconnect(peer);
    case Kind::greeting:
      join(peer, request.rank);
      return reply(peer, pmi_greeting_reply(request.rank, worlds_.at(peer->world).facts));
    case Kind::abort:
      return handlers_.aborted(peer->rank);
    case Kind::barrier:
      return enter_barrier(peer->world);
    case Kind::get:
      return worlds_.at(peer->world).store->get(key, [this, peer](const std::string& stored) {
        const std::string value = stored.substr(stored.empty() ? 0 : 1);
        reply(peer, pmi_get_reply(stored.empty() ? nullptr : &value));
      });
    case Kind::put:
      worlds_.at(peer->world).store->set(key, "=" + request.value);  // so that an empty value differs from none
      break;
    case Kind::init:
    case Kind::finalize:
    case Kind::other:
      break;
  }
  reply(peer, std::move(request.reply));
}

void PmiServer::reply(const PeerPointer& peer, std::string text) {
  peer->output = std::move(text);
  asio::async_write(peer->socket, asio::buffer(peer->output),
                    [self = shared_from_this(), peer](error_code error, std::size_t /*size*/) {
                      error ? self->disconnect(peer) : self->serve(peer);
                    });
}

// This node's puts are ahead of it on the same connection, so all nodes' are in the store when it opens.
void PmiServer::enter_barrier(int number) {
  World& world = worlds_.at(number);
  if (++world.at_barrier < node_size()) return;
  const std::string key = key_in(number, fmt::format("barrier/{}", world.barriers));
  world.store->barrier(key, static_cast<int>(settings_.node_sizes.size()), [this, &world] {
    world.at_barrier = 0;
    ++world.barriers;
    for (const PeerPointer& peer : world.peers) reply(peer, std::string(pmi_barrier_reply));
  });
}

}  // namespace idistrun::services
