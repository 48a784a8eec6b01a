#include "rendezvous/net/uplink.hpp"

#include <fmt/format.h>

#include <boost/asio/post.hpp>
#include <utility>

#include "rendezvous/net/address.hpp"
#include "rendezvous/net/codec.hpp"

namespace idistrun::net {

using namespace std::chrono_literals;
using membership::Member;

Uplink::Uplink(boost::asio::any_io_executor executor, Meeting meeting, Hub::Config hub_config, Handlers handlers)
    : executor_(std::move(executor)),
      meeting_(std::move(meeting)),
      hub_config_(std::move(hub_config)),
      handlers_(std::move(handlers)) {}

void Uplink::search() {
  if (channel_) channel_->abort();
  channel_.reset();
  // With one endpoint left to try, and that another job's, this would else call it without a pause.
  const auto pause = std::make_shared<boost::asio::steady_timer>(executor_, std::exchange(search_pause_, 100ms));
  pause->async_wait([this, pause](boost::system::error_code /*error*/) {
    net::search(executor_, meeting_,
                {.progress = [this](const std::string& status) { handlers_.event(Member::StillSearching{status}); },
                 .listening = std::bind_front(&Uplink::become_coordinator, this),
                 .connected = std::bind_front(&Uplink::become_member, this),
                 .failed = handlers_.failed});
  });
}

void Uplink::send(const membership::ToCoordinator& message) {
  if (channel_) return channel_->send(encode(message));
  boost::asio::post(executor_, [this, message] { hub_->hear_local_member(message); });
}

void Uplink::close(std::function<void()> done) {
  if (hub_) return hub_->close(std::move(done));
  if (channel_) channel_->abort();
  done();
}

Directions Uplink::directions(const membership::Start& start) const {
  Directions directions = connection_;
  // On the coordinator's machine our own line may run over loopback, which says nothing of the way to other machines.
  const bool beside_coordinator = is_loopback(connection_.store_address) || interface_of(connection_.store_address);
  if (beside_coordinator && !start.coordinator_address.empty()) {
    directions.store_address = directions.own_address = start.coordinator_address;
  }
  if (!start.serves_store && !start.first_node_address.empty()) directions.store_address = start.first_node_address;
  return directions;
}

void Uplink::become_coordinator(Listener listener) {
  const auto endpoint = listener.acceptor.local_endpoint();
  const bool confined = endpoint.address().is_loopback();
  const std::string address = confined ? endpoint.address().to_string() : "127.0.0.1";
  connection_ = {address, endpoint.port(), address};
  if (!confined && (meeting_.secret.empty() || meeting_.is_secret_public)) {
    handlers_.warn(
        fmt::format("port {} is open to the network with no secret, so any host that reaches it can join; "
                    "give all nodes the same --secret-file or IDIST_SECRET",
                    endpoint.port()));
  }
  const auto to_local_member = [this](const membership::ToMember& message) {
    boost::asio::post(executor_, [this, message] { handlers_.event(Member::Received{message}); });
  };
  hub_ = std::make_unique<Hub>(
      std::move(listener), hub_config_,
      Hub::Handlers{to_local_member, handlers_.open_store, handlers_.store_client, handlers_.warn, handlers_.joined});
  handlers_.event(Member::Connected{.local = true});
}

void Uplink::become_member(Greeted greeted) {
  boost::system::error_code ignored;
  connection_ = {remote_address(greeted.socket), greeted.socket.remote_endpoint(ignored).port(),
                 local_address(greeted.socket)};
  const auto frame = [this](const std::string& payload) {
    handlers_.event(Member::Received{decode_to_member(payload)});
  };
  const auto closed = [this](const std::string& how, bool mismatch) {
    if (mismatch && meeting_.is_guess()) meeting_.move_on(connection_.store_port);
    if (!mismatch || meeting_.is_guess()) return handlers_.event(Member::Disconnected{how});
    handlers_.failed(fmt::format("refused by {}: {}", join_host_port(meeting_.host, meeting_.port), how));
  };
  channel_ = Channel::open(std::move(greeted), {frame, closed});
  handlers_.event(Member::Connected{.local = false});
}

}  // namespace idistrun::net
