// The input is tried as raw bytes on a connection, and line by line as messages to a running coordinator and member.
#include "rendezvous/membership/coordinator.hpp"
#include "rendezvous/membership/member.hpp"
#include "rendezvous/net/codec.hpp"
#include "rendezvous/net/session.hpp"
#include "tests/fuzz/input.hpp"

using namespace idistrun;
using namespace idistrun::membership;
using namespace std::chrono_literals;

namespace {

void try_bytes(std::string_view input, const std::string& secret) {
  const std::string nonce(net::nonce_size, 'n');
  net::Session session(net::Session::Side::coordinator, secret, nonce);
  if (!input.starts_with(net::magic)) session.feed(net::Session(net::Session::Side::member, secret, nonce).greeting());
  session.feed(input);
  try {
    while (session.next()) require(secret.empty());
  } catch (const net::ProtocolError&) {
    return;
  }
}

template <class Message>
std::optional<Message> try_decoding(Message (*decode)(std::string_view), std::string_view line) {
  std::optional<Message> message;
  try {
    message = decode(line);
  } catch (const net::ProtocolError&) {
    return std::nullopt;
  }
  require(net::encode(decode(net::encode(*message))) == net::encode(*message));
  return message;
}

}  // namespace

void try_input(std::string_view input) {
  try_bytes(input, "");
  try_bytes(input, "sesame");

  Time now;
  const Judge judge = [](const Ending& /*ending*/) { return Ruling{{1}, "again"}; };
  const Hello own{.min_nodes = 2, .max_nodes = 2};
  Coordinator coordinator({.max_restarts = 2, .join_deadline = now + 1h, .node_timeout = 5s, .judge = judge});
  coordinator.step(Coordinator::Received{local_peer, own}, now);
  Member member({.hello = own, .join_deadline = now + 1h, .node_timeout = 5s, .judge = judge}, now);
  member.step(Member::Connected{false}, now);

  for (PeerId turn = 0; !input.empty(); ++turn, now += 1s) {
    const std::string_view line = input.substr(0, input.find('\n'));
    input.remove_prefix(std::min(line.size() + 1, input.size()));
    if (const auto message = try_decoding(net::decode_to_coordinator, line)) {
      coordinator.step(Coordinator::Received{1 + turn / 8, *message}, now);
    }
    if (const auto message = try_decoding(net::decode_to_member, line)) member.step(Member::Received{*message}, now);
    if (line.empty()) coordinator.step(Coordinator::Received{local_peer, Done{static_cast<int>(turn % 2)}}, now);
    coordinator.step(Coordinator::Tick{}, now);
    member.step(Member::Tick{}, now);
  }
}
