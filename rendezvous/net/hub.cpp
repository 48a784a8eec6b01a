#include "rendezvous/net/hub.hpp"

#include <algorithm>
#include <utility>

#include "rendezvous/net/address.hpp"
#include "rendezvous/net/codec.hpp"

namespace idistrun::net {
namespace {

constexpr std::chrono::seconds farewell_patience{3};

bool is_on_this_machine(const Socket& socket) {
  const std::string address = remote_address(socket);
  return is_loopback(address) || address == local_address(socket);
}

void after_farewell(const boost::asio::any_io_executor& executor, std::function<void()> action) {
  auto timer = std::make_shared<boost::asio::steady_timer>(executor, farewell_patience);
  timer->async_wait([timer, action = std::move(action)](boost::system::error_code /*error*/) { action(); });
}

}  // namespace

Hub::Hub(Listener listener, Config config, Handlers handlers)
    : executor_(listener.acceptor.get_executor()),
      handlers_(std::move(handlers)),
      store_networks_(std::move(config.store_networks)),
      coordinator_(std::move(config.coordinator)),
      alarm_(executor_, [this] { step(Coordinator::Tick{}); }),
      port_(std::move(listener), std::move(config.secret),
            {.launcher = std::bind_front(&Hub::accept_launcher, this),
             .store_client = std::bind_front(&Hub::accept_store_client, this),
             .warn = handlers_.warn}) {}

void Hub::hear_local_member(const membership::ToCoordinator& message) {
  // Through the codec, so that text which is not UTF-8 changes in the same way as the other nodes' does.
  step(Coordinator::Received{membership::local_peer, decode_to_coordinator(encode(message)), {}});
}

void Hub::close(std::function<void()> done) {
  closing_ = true;
  port_.release(false);
  if (channels_.empty()) return done();
  closed_ = std::move(done);
  for (const auto& [_, channel] : channels_) channel->finish();
  after_farewell(executor_, [this] {
    if (closed_) std::exchange(closed_, nullptr)();
  });
}

void Hub::accept_launcher(Greeted greeted, const std::string& first_payload) {
  auto first = decode_to_coordinator(first_payload);
  membership::Route route;
  if (!is_on_this_machine(greeted.socket)) route = {remote_address(greeted.socket), local_address(greeted.socket)};
  const membership::PeerId peer = ++last_peer_;
  const auto frame = [this, peer](const std::string& payload) {
    step(Coordinator::Received{peer, decode_to_coordinator(payload), {}});
  };
  const auto closed = [this, peer](const std::string& how, bool /*mismatch*/) {
    step(Coordinator::Disconnected{peer, how});
    forget(peer);
  };
  channels_[peer] = Channel::open(std::move(greeted), {frame, closed});
  step(Coordinator::Received{peer, std::move(first), route});
}

void Hub::accept_store_client(Socket socket) {
  if (!node_addresses_) return;
  const std::string address = remote_address(socket);
  const auto contains = [&](const std::string& network) { return is_within(address, network); };
  if (is_on_this_machine(socket) || node_addresses_->contains(address) ||
      std::ranges::any_of(store_networks_, contains)) {
    handlers_.store_client(std::move(socket));
  } else if (!address.empty() && !std::exchange(warned_of_outsider_, true)) {
    handlers_.warn("refused a connection to the store from " + address +
                   ", which is not one of the job's nodes; --store-allow lets other addresses in");
  }
}

void Hub::forget(membership::PeerId peer) {
  if (const auto entry = channels_.extract(peer)) entry.mapped()->abort();
  if (channels_.empty() && closed_) std::exchange(closed_, nullptr)();
}

void Hub::step(const Coordinator::Event& event) {
  if (closing_) return;
  for (const auto& action : coordinator_.step(event, std::chrono::steady_clock::now())) {
    std::visit([this](const auto& each) { perform(each); }, action);
  }
  alarm_.set(coordinator_.deadline());
}

void Hub::perform(const Coordinator::Send& action) {
  if (action.peer == membership::local_peer) {
    handlers_.to_local_member(decode_to_member(encode(action.message)));
  } else {
    channels_.at(action.peer)->send(encode(action.message));
  }
}

void Hub::perform(const Coordinator::Disconnect& action) {
  channels_.at(action.peer)->finish();
  after_farewell(executor_, [this, peer = action.peer] { forget(peer); });
}

void Hub::perform(const Coordinator::OpenStore& action) {
  node_addresses_.emplace(action.node_addresses.begin(), action.node_addresses.end());
  handlers_.open_store();
}

void Hub::perform(const Coordinator::ReleasePort& action) { port_.release(action.to_rank_0); }

void Hub::perform(const Coordinator::NoteJoin& action) { handlers_.joined(action.host, action.workers); }

void Hub::perform(const membership::Warn& action) { handlers_.warn(action.text); }

}  // namespace idistrun::net
