#include "runtime/backends/cpu/mesh/mesh.hpp"

#include <pthread.h>
#include <sys/random.h>

#include <cstring>
#include <set>

#include "runtime/backends/cpu/shm/failures.hpp"
#include "runtime/backends/cpu/shm/memory.hpp"
#include "runtime/base/bytes.hpp"
#include "runtime/base/unix_socket.hpp"

namespace idist::detail::shm {
namespace {

using namespace std::chrono_literals;

// Callers that have not yet shown a secret. Beyond this the oldest is dropped, and calls again if it is a member.
constexpr std::size_t max_strangers = 128;
constexpr auto redial_after = 10ms;
constexpr auto notice_time = 100ms;
constexpr auto inquiry_time = 1000ms;

std::string socket_name(const Contact& contact) {
  return "idist/mesh/" + std::to_string(contact.name[0]) + "-" + std::to_string(contact.name[1]);
}

// In the same time wherever they differ.
bool are_equal(const Secret& a, const Secret& b) { return ((a[0] ^ b[0]) | (a[1] ^ b[1])) == 0; }

bool is_shortage(int problem) { return problem == EMFILE || problem == ENFILE; }

std::runtime_error out_of_descriptors(int rank) {
  return std::runtime_error("rank " + std::to_string(rank) + " has too many open files to connect; raise ulimit -n");
}

}  // namespace

Listeners::Listeners(const Topology& topology, int own, const Network& network) {
  for (Secret* secret : {&contact.name, &contact.call, &contact.answer}) {
    if (::getrandom(secret, sizeof *secret, 0) != sizeof *secret) throw_errno("getrandom");
  }
  sockets[0] = Socket([&] { return unix_socket::listen(socket_name(contact)); });
  if (!sockets[0]) throw_errno("listening on a Unix socket");
  if (topology.nodes() > 1) std::tie(sockets[1], contact.address) = listen_on(network, topology.local_of(own));
}

Failure Failure::of(std::uint64_t call, const std::exception& error) {
  Failure failure{call, dynamic_cast<const Timeout*>(&error) != nullptr};
  std::string_view(error.what()).copy(failure.text.data(), failure.text.size() - 1);
  return failure;
}

void Failure::raise() const {
  if (is_timeout) throw Timeout(text.data());
  throw PeerFailure(text.data());
}

Mesh::Mesh(Topology topology, std::vector<int> ranks, int own, Listeners listeners, std::vector<Contact> contacts)
    : topology_(std::move(topology)),
      ranks_(std::move(ranks)),
      own_(own),
      contacts_(std::move(contacts)),
      listeners_(std::move(listeners.sockets)),
      thread_([this] { serve(); }) {}

Mesh::~Mesh() {
  std::unique_lock lock(mutex_);
  is_closing_ = true;
  lock.unlock();
  work_.ring();
  thread_.join();
}

Link* Mesh::link(int peer, Lane lane) {
  const std::lock_guard lock(mutex_);
  Route& route = routes_[{peer, lane}];
  if (route.link) return route.link.get();
  if (route.error) std::rethrow_exception(route.error);
  if (!std::exchange(route.is_dialing, true)) start_call(peer, lane);
  return nullptr;
}

std::vector<int> Mesh::remote_peers(Lane lane) {
  const std::lock_guard lock(mutex_);
  std::vector<int> peers;
  for (const auto& [key, route] : routes_) {
    const bool is_remote = topology_.node_of(key.first) != topology_.node_of(own_);
    if (route.link && key.second == lane && is_remote) peers.push_back(key.first);
  }
  return peers;
}

Failure Mesh::failure() {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Mesh::fail(const Failure& failure) {
  std::unique_lock lock(mutex_);
  // A member that has ended may have told why just before.
  advance();
  work_.ring();
  learn(failure);
  changed_.wait_for(lock, notice_time,
                    [&] { return std::ranges::count(outgoing_, Lane::Notice, &Handshake::lane) == 0; });
}

void Mesh::learn(const Failure& failure) {
  if (failure.call >= failure_.call) return;
  // The first reason stays, since the later ones follow from it.
  if (failure_.call == Failure::none) failure_ = failure;
  failure_.text.back() = '\0';
  failed_call = failure_.call = failure.call;
  std::set<int> peers;
  for (const auto& [key, route] : routes_) peers.insert(key.first);
  for (const int peer : peers) start_call(peer, Lane::Notice);
  bell(Lane::Collectives).ring();
}

int Mesh::find_straggler(int peer) {
  std::unique_lock lock(mutex_);
  answers_.clear();
  while (true) {
    start_call(peer, Lane::Inquiry);
    if (!changed_.wait_for(lock, inquiry_time, [&] { return answers_.contains(peer); })) return peer;
    // One that is a call behind may still be waiting there for the member that stopped in the middle of it.
    const int next = answers_.at(peer).awaited;
    if (next < 0 || next >= topology_.size()) return peer;
    if (next == own_ || answers_.contains(next)) return peer;
    peer = next;
  }
}

void Mesh::start_call(int peer, Lane lane) {
  outgoing_.push_back({.peer = peer, .lane = lane, .is_local = topology_.node_of(peer) == topology_.node_of(own_)});
  work_.ring();
}

void Mesh::serve() {
  ::pthread_setname_np(::pthread_self(), "idist-mesh");
  std::unique_lock lock(mutex_);
  while (!is_closing_) {
    work_.silence();
    advance();
    std::vector<pollfd> polled{{work_.get(), POLLIN}};
    for (const Socket& listener : listeners_) polled.push_back({listener.get(), POLLIN});
    for (const Handshake& call : incoming_) polled.push_back({call.socket.get(), POLLIN});
    bool must_redial = false;
    for (const Handshake& call : outgoing_) {
      polled.push_back({call.socket.get(), call.has_greeted ? Link::In : Link::Out});
      must_redial |= !call.socket;
    }
    lock.unlock();
    ::poll(polled.data(), polled.size(), must_redial ? static_cast<int>(redial_after.count()) : -1);
    lock.lock();
  }
}

void Mesh::advance() {
  accept_calls();
  incoming_.remove_if([&](Handshake& call) { return advance_answer(call); });
  // Not remove_if, since a call may add others.
  for (auto call = outgoing_.begin(); call != outgoing_.end();) {
    call = advance_call(*call) ? outgoing_.erase(call) : std::next(call);
  }
  changed_.notify_all();
}

void Mesh::accept_calls() {
  for (Socket& listener : listeners_) {
    // A few at a time, so that each gets to speak before it can be dropped.
    for (std::size_t count = 0; listener && count < max_strangers / 4; ++count) {
      Handshake call{.socket = accept_from(listener), .is_local = &listener == listeners_.data()};
      if (!call.socket && !is_shortage(errno)) break;
      if (!call.socket && incoming_.empty()) {
        // The kernel reports the shortage before it looks for a caller.
        if (pollfd waiting{listener.get(), POLLIN}; ::poll(&waiting, 1, 0) != 1) break;
        listener = Socket();
        learn(Failure::of(0, out_of_descriptors(ranks_[own_])));
      } else if (!call.socket || incoming_.size() == max_strangers) {
        incoming_.pop_front();
      }
      if (call.socket && (!call.is_local || unix_socket::own_peer(call.socket.get()))) {
        incoming_.push_back(std::move(call));
      }
    }
  }
}

Mesh::Heard Mesh::listen_to(Handshake& call) {
  while (call.heard.size() < sizeof(Greeting)) {
    auto received = unix_socket::receive(call.socket.get(), sizeof(Greeting) - call.heard.size());
    if (!received) return Heard::Part;
    if (received->text.empty()) return Heard::End;
    call.heard += received->text;
    if (received->attached) call.memory = std::move(received->attached);
  }
  return Heard::All;
}

bool Mesh::greet(const Handshake& call, const Secret& secret, bool is_declined) const {
  Greeting greeting{};
  greeting.secret = secret;
  greeting.member = own_;
  greeting.lane = call.lane;
  greeting.is_declined = is_declined;
  greeting.awaited = awaited;
  greeting.failure = failure_;
  const bool brings_memory = call.peer != nobody && call.memory;
  return unix_socket::send(call.socket.get(), idist::bytes_of(greeting),
                           brings_memory ? std::vector{call.memory.get()} : std::vector<int>());
}

bool Mesh::advance_answer(Handshake& call) {
  if (const Heard heard = listen_to(call); heard != Heard::All) return heard == Heard::End;
  const auto greeting = value_at<Greeting>(call.heard.data());
  const int peer = greeting.member;
  if (!are_equal(greeting.secret, contacts_[own_].call) || peer < 0 || peer >= topology_.size()) return true;
  learn(greeting.failure);
  call.lane = greeting.lane;
  if (call.lane == Lane::Inquiry) greet(call, contacts_[own_].answer);
  if (call.lane >= Lane::Inquiry) return true;
  // If two call each other at once, the first member's call counts.
  const Route& route = routes_[{peer, call.lane}];
  const bool is_declined = route.link || (route.is_dialing && own_ < peer);
  if (greet(call, contacts_[own_].answer, is_declined) && !is_declined) establish(call, peer, /*has_dialed=*/false);
  return true;
}

bool Mesh::advance_call(Handshake& call) try {
  const Contact& contact = contacts_[call.peer];
  const bool is_for_link = call.lane < Lane::Inquiry;
  if (is_for_link && routes_[{call.peer, call.lane}].link) return true;
  if (!call.socket) {
    if (Clock::now() < call.dial_at) return false;
    call.socket =
        call.is_local ? Socket([&] { return unix_socket::connect(socket_name(contact)); }) : dial(contact.address);
    if (!call.socket) return on_call_failed(call, errno);
    if (call.is_local && !unix_socket::own_peer(call.socket.get())) return on_call_failed(call, ECONNREFUSED);
    const auto members = static_cast<int>(topology_.neighbours_of(own_).size());
    if (call.is_local && is_for_link) call.memory = make_ring_memory(members);
  }
  if (!call.has_greeted) {
    call.has_greeted = greet(call, contact.call);
    if (!call.has_greeted) return errno != EAGAIN && on_call_failed(call, errno);
    if (call.lane == Lane::Notice) return true;
  }
  const Heard heard = listen_to(call);
  if (heard != Heard::All) return heard == Heard::End && on_call_failed(call, ECONNRESET);
  const auto answer = value_at<Greeting>(call.heard.data());
  if (!are_equal(answer.secret, contact.answer)) return on_call_failed(call, ECONNREFUSED);
  learn(answer.failure);
  // Its own call is on the way, unless it dies first, which another call of ours then shows.
  if (answer.is_declined) return on_call_failed(call, EAGAIN);
  is_for_link ? establish(call, call.peer, /*has_dialed=*/true) : void(answers_.emplace(call.peer, answer));
  return true;
} catch (const std::system_error& error) {
  return on_call_failed(call, error.code().value());
}

bool Mesh::on_call_failed(Handshake& call, int problem) {
  if (problem == EAGAIN || problem == ECONNRESET || problem == EPIPE) {
    call = {.peer = call.peer, .lane = call.lane, .dial_at = Clock::now() + redial_after, .is_local = call.is_local};
    return false;
  }
  if (call.lane >= Lane::Inquiry) return true;
  std::exception_ptr& error = routes_[{call.peer, call.lane}].error;
  if (problem == ECONNREFUSED) {
    error = std::make_exception_ptr(lost({ranks_[call.peer]}));
  } else if (is_shortage(problem)) {
    error = std::make_exception_ptr(out_of_descriptors(ranks_[own_]));
  } else {
    const std::string where = call.is_local ? "" : " at " + contacts_[call.peer].address.text();
    error = std::make_exception_ptr(unreachable(ranks_[own_], ranks_[call.peer], where, problem));
  }
  bell(call.lane).ring();
  return true;
}

void Mesh::establish(Handshake& call, int peer, bool has_dialed) {
  Route& route = routes_[{peer, call.lane}];
  const auto members = static_cast<int>(topology_.neighbours_of(own_).size());
  try {
    // The kernel drops a descriptor for which there is no room.
    if (call.is_local && !call.memory) throw out_of_descriptors(ranks_[own_]);
    route.link = call.is_local ? make_ring_link(std::move(call.socket), call.memory, members, has_dialed)
                               : make_tcp_link(std::move(call.socket));
  } catch (const std::exception&) {
    route.error = std::current_exception();
  }
  bell(call.lane).ring();
}

}  // namespace idist::detail::shm
