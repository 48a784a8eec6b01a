#include "rendezvous/net/store_gate.hpp"

#include <poll.h>

#include <algorithm>
#include <boost/asio/post.hpp>
#include <chrono>
#include <utility>

#include "rendezvous/net/address.hpp"

namespace idistrun::net {
namespace {

using boost::asio::ip::tcp;
using Owner = membership::OwnerResponse::Owner;

constexpr std::chrono::seconds question_gap{1};
constexpr std::size_t questions_per_note = 1024;
constexpr std::size_t waiting_callers_limit = std::size_t{1} << 16;

// Without a zone, which means nothing on another machine.
std::string plain_address(const tcp::endpoint& endpoint) {
  const std::string text = endpoint.address().to_string();
  return text.substr(0, text.find('%'));
}

bool has_hung_up(Socket& socket) {
  pollfd end{.fd = socket.native_handle(), .events = POLLRDHUP};
  return poll(&end, 1, 0) > 0;
}

tcp::endpoint endpoint_at(const std::string& address, int port) {
  return {boost::asio::ip::make_address(address), static_cast<boost::asio::ip::port_type>(port)};
}

}  // namespace

StoreGate::StoreGate(const boost::asio::any_io_executor& executor, Settings settings, Handlers handlers)
    : executor_(executor),
      settings_(std::move(settings)),
      handlers_(std::move(handlers)),
      alarm_(executor, [this] { repeat(); }) {}

void StoreGate::begin_generation(int node_count) {
  node_count_ = node_count;
  node_at_.clear();
  callers_.clear();
  forwarding_.reset();
}

void StoreGate::close() {
  node_count_ = 0;
  callers_.clear();
}

void StoreGate::note_forwarding(const Address& called, const Address& reached) {
  forwarding_ = {endpoint_at(called.first, called.second), endpoint_at(reached.first, reached.second)};
}

// The kernel gives one source port to connections with different destinations. So a socket of ours stands only for a
// connection that arrived just where its own destination leads, and of those there is one for each source.
bool StoreGate::is_ours(const Ends& ends) const {
  return is_owners(ends) ||
         (forwarding_ && ends.to == forwarding_->to && is_owners(Ends{ends.from, forwarding_->from}));
}

void StoreGate::accept(Socket socket) {
  const auto ends = peers_ends(socket);
  if (node_count_ == 0 || !ends) return;
  if (settings_.trusts_network || is_ours(*ends)) return handlers_.admit(std::move(socket));
  if (callers_.size() == waiting_callers_limit) return;

  Caller caller{std::move(socket), *ends};
  const std::string address = plain_address(ends->from);
  // No other node may speak for this machine: it can have a connection of its own between the same private addresses.
  caller.is_on_a_node = interface_of(address).has_value();
  if (caller.is_on_a_node) return refuse(caller);
  if (const auto known = node_at_.find(address); known != node_at_.end()) caller.node = known->second;
  callers_.emplace(next_ticket_++, std::move(caller));
  ask_soon();
}

// A node's workers call together, so one note asks about many.
void StoreGate::ask_soon() {
  if (!std::exchange(is_asking_, true)) boost::asio::post(executor_, [this] { ask(); });
}

void StoreGate::ask() {
  is_asking_ = false;
  std::map<int, membership::OwnerRequest> requests;
  const auto send = [&](int node) { handlers_.send({node, std::exchange(requests[node], {})}); };
  for (auto& [ticket, caller] : callers_) {
    if (!std::exchange(caller.is_due, false)) continue;
    const auto& [from, to] = caller.ends;
    const int node = caller.node.value_or(membership::Note::everyone);
    requests[node].items.push_back({ticket, plain_address(from), from.port(), plain_address(to), to.port()});
    if (requests[node].items.size() == questions_per_note) send(node);
  }
  for (const auto& [node, request] : requests) {
    if (!request.items.empty()) send(node);
  }
  if (!callers_.empty() && !std::exchange(will_repeat_, true)) {
    alarm_.set(std::chrono::steady_clock::now() + question_gap);
  }
}

void StoreGate::repeat() {
  will_repeat_ = false;
  for (auto entry = callers_.begin(); entry != callers_.end();) {
    entry->second.is_due = true;
    entry = has_hung_up(entry->second.socket) ? callers_.erase(entry) : std::next(entry);
  }
  ask();
}

void StoreGate::hear(const membership::Note& note) {
  if (const auto* request = std::get_if<membership::OwnerRequest>(&note.body)) answer(note.from, *request);
  if (const auto* response = std::get_if<membership::OwnerResponse>(&note.body)) weigh(note.from, *response);
}

void StoreGate::answer(int node_rank, const membership::OwnerRequest& request) const {
  membership::OwnerResponse response;
  for (const auto& item : request.items) {
    const Ends ends{endpoint_at(item.from_address, item.from_port), endpoint_at(item.to_address, item.to_port)};
    response.items.push_back({item.ticket, is_ours(ends)                     ? Owner::this_user
                                           : interface_of(item.from_address) ? Owner::another_user
                                                                             : Owner::another_machine});
  }
  handlers_.send({node_rank, std::move(response)});
}

void StoreGate::weigh(int node_rank, const membership::OwnerResponse& response) {
  for (const auto& [ticket, owner] : response.items) {
    const auto entry = callers_.find(ticket);
    if (entry == callers_.end()) continue;
    Caller& caller = entry->second;
    const std::string address = plain_address(caller.ends.from);
    if (owner == Owner::this_user) {
      note_node(node_rank, address);
      handlers_.admit(std::move(callers_.extract(entry).mapped().socket));
      continue;
    }
    caller.is_on_a_node = caller.is_on_a_node || owner == Owner::another_user;
    caller.denials.insert(node_rank);
    if (std::ssize(caller.denials) < node_count_) {
      // Several nodes may share that address.
      if (std::exchange(caller.node, std::nullopt)) caller.is_due = true;
      ask_soon();
      continue;
    }
    const auto contains = [&](const std::string& network) { return is_within(address, network); };
    if (!caller.is_on_a_node && std::ranges::any_of(settings_.networks, contains)) {
      handlers_.admit(std::move(caller.socket));
    } else {
      refuse(caller);
    }
    callers_.erase(entry);
  }
}

void StoreGate::refuse(Caller& caller) {
  // A worker that was stopped as it called has left a socket that is nobody's.
  if (has_hung_up(caller.socket) || std::exchange(has_warned_, true)) return;
  const std::string address = plain_address(caller.ends.from);
  handlers_.warn(
      "refused a connection to the store from " + address +
      (caller.is_on_a_node ? ", which no process of yours made"
                           : ", which is not one of the job's nodes; --store-allow lets other machines in") +
      "\n    if it is a worker, in a container or behind address translation, the job needs --trust-network");
}

}  // namespace idistrun::net
