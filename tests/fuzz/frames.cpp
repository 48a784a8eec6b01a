// The input is tried as raw bytes on a connection, and line by line as messages to a running coordinator
// and member.
#include <deque>

#include "launcher/diagnosis/verdict.hpp"
#include "rendezvous/membership/participant.hpp"
#include "rendezvous/net/framing.hpp"
#include "rendezvous/protocol/codec.hpp"
#include "tests/fuzz/input.hpp"

using namespace idistrun;
using namespace idistrun::membership;
using namespace std::chrono_literals;

namespace {

void try_bytes(std::string_view input, const net::Secret& secret) {
  const std::string nonce(net::nonce_size, 'n');
  net::Framing session(net::Framing::Side::coordinator, secret, nonce);
  if (!input.starts_with(net::magic)) session.feed(net::Framing(net::Framing::Side::member, secret, nonce).greeting());
  session.feed(input);
  try {
    while (session.next()) require(secret.use == net::Secret::Use::never);
  } catch (const net::ProtocolError&) {
    return;
  }
}

std::optional<Message> try_decoding(std::string_view line) {
  std::optional<Message> message;
  try {
    message = membership::decode(line);
  } catch (const net::ProtocolError&) {
    return std::nullopt;
  }
  require(membership::encode(membership::decode(membership::encode(*message))) == membership::encode(*message));
  return message;
}

// An agent whose connection to itself works, whose workers end when told to, and whose calls to others get no answer.
class Subject {
 public:
  Subject(bool is_elastic, const Event& first)
      : machine_({.hello = {.id = "own", .bounds = {2, 2, is_elastic}, .node_timeout = 5s},
                  .endpoints = {{}},
                  .join_timeout = 1h,
                  .max_restarts = 2,
                  .judge = diagnosis::decide},
                 Time()) {
    step(Tick{}, Time());
    step(first, Time());
  }

  void step(const Event& first, Time now) {
    for (std::deque<Event> events{first}; !events.empty(); events.pop_front()) {
      for (const Action& action : machine_.step(events.front(), now)) {
        const auto* call = std::get_if<Dial>(&action);
        const auto* send = std::get_if<Send>(&action);
        const auto* duty = std::get_if<AgentAction>(&action);
        if (call && call->contact.id == "own" && call->contact.port == 0)
          events.emplace_back(Answered{own_connection_ = call->connection});
        if (send && send->connection == own_connection_) events.emplace_back(Received{far_end(), send->message});
        if (send && send->connection == far_end()) events.emplace_back(Received{own_connection_, send->message});
        if (duty && std::holds_alternative<Launch>(*duty)) is_working_ = true;
        if (duty && std::holds_alternative<StopWorkers>(*duty) && std::exchange(is_working_, false)) {
          events.emplace_back(WorkersGone{{.suspects = {{.cause = Cause::own_error, .exit_code = 1}}}});
        }
      }
    }
  }

 private:
  ConnectionId far_end() const { return own_connection_ + (ConnectionId{1} << 32) + 1; }

  Participant machine_;
  ConnectionId own_connection_ = 0;
  bool is_working_ = false;
};

}  // namespace

void try_input(std::string_view input) {
  try_bytes(input, {});
  try_bytes(input, net::Secret::of("sesame"));

  Time now;
  Subject fixed(false, Listening{}), elastic(true, Listening{}), member(true, Found{1});
  // An empty line of input moves on to a new connection.
  for (ConnectionId connection = 1; !input.empty(); now += 300ms) {
    const std::string_view text = input.substr(0, input.find('\n'));
    input.remove_prefix(std::min(text.size() + 1, input.size()));
    connection += text.empty() ? 2 : 0;
    const auto message = try_decoding(text);
    for (Subject* subject : {&fixed, &elastic, &member}) {
      message ? subject->step(Received{connection, *message}, now) : subject->step(Tick{}, now);
    }
  }
}
