#include "runtime/backends/cpu/mesh/mailbox.hpp"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "runtime/backends/cpu/shm/failures.hpp"

namespace idist::detail::shm {
namespace {

// A deadline further off would overflow the clock.
constexpr std::chrono::milliseconds longest_wait = std::chrono::years(100);

constexpr std::chrono::milliseconds sweep_interval(50);

// What keeping an eager message takes.
std::size_t cost_of(std::size_t bytes) { return bytes + 128; }

bool fits(const Message& receiver, int peer, int tag) {
  const Envelope& wanted = receiver.envelope;
  return wanted.tag == tag && (wanted.peer == peer || wanted.peer == Envelope::anyone);
}

}  // namespace

Mailbox::Mailbox(std::shared_ptr<Mesh> mesh, bool may_spin)
    : mesh_(std::move(mesh)),
      backoff_(may_spin, /*uses_sockets=*/mesh_->topology().nodes() > 1),
      peers_(mesh_->topology().size()) {}

std::shared_ptr<Mailbox> Mailbox::open(std::shared_ptr<Mesh> mesh, bool may_spin) {
  std::shared_ptr<Mailbox> self(new Mailbox(std::move(mesh), may_spin));
  // Detached, since the last owner of a backend may be one of its callbacks, or hold a lock that they need.
  std::thread([self] {
    ::pthread_setname_np(::pthread_self(), "idist-messages");
    Lock lock(self->mutex_);
    self->attendant_ = std::this_thread::get_id();
    while (!self->error_) self->attend(lock, nullptr, Backoff::Clock::now() + longest_wait);
  }).detach();
  return self;
}

void Mailbox::transfer(Message& message, const WaitPolicy& wait_policy) {
  Lock lock(mutex_);
  start(message);
  await(lock, message, wait_policy);
  if (message.error) std::rethrow_exception(message.error);
}

void Mailbox::post(Message& message) {
  Lock lock(mutex_);
  if (posted_.size() >= max_under_way) {
    message.then = nullptr;
    throw std::length_error(std::to_string(max_under_way) + " messages are under way; wait for some of them first");
  }
  message.entry = posted_.insert(posted_.end(), &message);
  start(message);
  if (!error_) pump();
  if (!posted_.empty()) call_attendant();
  call_back(lock);
}

void Mailbox::wait(Message& message, const WaitPolicy& wait_policy) {
  Lock lock(mutex_);
  await(lock, message, wait_policy);
}

void Mailbox::close(const std::exception_ptr& error) {
  Lock lock(mutex_);
  fail_all(error);
  mesh_.reset();
  call_back(lock);
}

std::vector<std::pair<bool, int>> Mailbox::under_way() {
  const Lock lock(mutex_);
  std::vector<std::pair<bool, int>> messages;
  for (const Message* message : posted_) messages.emplace_back(!message->place, message->envelope.peer);
  return messages;
}

void Mailbox::await(Lock& lock, Message& message, const WaitPolicy& wait_policy) {
  message.is_awaited = true;
  for (Backoff backoff = backoff_; !message.is_done;) {
    if (pump()) {
      backoff.reset();
      continue;
    }
    lock.unlock();
    const bool may_go_on = backoff.pause();
    if (!may_go_on && wait_policy.observer) wait_policy.observer->on_long_wait();
    lock.lock();
    if (!may_go_on) sleep(lock, message, wait_policy.timeout);
  }
  // The attendant may be asleep, and not know that there is more to write.
  const auto has_more = [](const Peer* peer) { return !peer->outgoing.empty(); };
  if ((sleepers_ > 0 || !posted_.empty()) && std::ranges::any_of(active_, has_more)) call_attendant();
  // The waiter calls its own message's callback, so that no other thread still holds its tensors as the program ends.
  if (auto then = std::exchange(message.then, nullptr)) {
    lock.unlock();
    std::exchange(then, nullptr)();
    lock.lock();
  }
  call_back(lock);
}

void Mailbox::sleep(Lock& lock, const Message& message, std::chrono::milliseconds timeout) {
  // A callback may be what the peer waits for.
  call_back(lock);
  if (message.is_done) return;
  const auto deadline = Backoff::Clock::now() + std::min(timeout, longest_wait);
  ++sleepers_;
  call_attendant();
  while (!message.is_done && Backoff::Clock::now() < deadline) {
    // It is, if a callback waits for a message.
    const bool is_attendant = std::this_thread::get_id() == attendant_;
    is_attendant ? attend(lock, &message, deadline) : void(changed_.wait_until(lock, deadline));
  }
  --sleepers_;
  if (message.is_done) return;
  const int peer = message.envelope.peer;
  const std::string who = peer == Envelope::anyone ? "any rank" : describe_ranks({{mesh_->rank_of(peer)}});
  fail_all(std::make_exception_ptr(timed_out(timeout, who)));
}

// Moves what it can, and then sleeps once.
void Mailbox::attend(Lock& lock, const Message* own, Backoff::Clock::time_point deadline) {
  const std::shared_ptr<Mesh> mesh = mesh_;
  const auto is_needed = [&] { return sleepers_ > 0 || !posted_.empty(); };
  // It spins only in the place of a caller, and so takes no core from one that computes.
  for (Backoff backoff = backoff_; is_needed();) {
    if (pump()) {
      backoff.reset();
    } else if (sleepers_ == 0 || backoff.is_over()) {
      break;
    }
    call_back(lock);
    lock.unlock();
    backoff.pause();
    lock.lock();
    if (error_ || (own && own->is_done)) return;
  }
  Sleeper sleeper(mesh->bell(Lane::Messages));
  if (Backoff::Clock::now() >= next_sweep_) sweep(sleeper);
  if (!callbacks_.empty() || (own && own->is_done)) return call_back(lock);
  for (const Peer* peer : active_) {
    if (!is_needed() || !peer->link) continue;
    if (listens_to(*peer)) sleeper.watch(*peer->link, Link::In);
    if (!peer->outgoing.empty()) sleeper.watch(*peer->link, Link::Out);
  }
  const auto until = next_sweep_ == Backoff::Clock::time_point() ? deadline : std::min(deadline, next_sweep_);
  lock.unlock();
  sleeper.sleep(std::chrono::ceil<std::chrono::milliseconds>(until - Backoff::Clock::now()));
  lock.lock();
  sleeper.wake();
  if (next_sweep_ == Backoff::Clock::time_point()) next_sweep_ = Backoff::Clock::now() + sweep_interval;
}

// Takes what other nodes have sent ahead of its receive. A sender may have ended, and its kernel keeps the rest only
// for minutes. If something then wakes the attendant, it stays away for a while, since callers mostly take it sooner.
void Mailbox::sweep(Sleeper& sleeper) {
  const std::vector<int> members = mesh_->remote_peers(Lane::Messages);
  for (const int member : members) activate(member);
  is_sweeping_ = true;
  while (pump()) continue;
  is_sweeping_ = false;
  for (const int member : members) {
    if (!peers_[member]->error) sleeper.watch(*peers_[member]->link, Link::In);
  }
  next_sweep_ = {};
}

void Mailbox::call_back(Lock& lock) {
  // One at a time, since one may wait for the next.
  while (!callbacks_.empty()) {
    auto callback = std::move(callbacks_.front());
    callbacks_.pop_front();
    lock.unlock();
    std::exchange(callback, nullptr)();
    lock.lock();
  }
}

Mailbox::Peer& Mailbox::activate(int member) {
  if (!peers_[member]) peers_[member] = std::make_unique<Peer>(Peer{member});
  Peer& peer = *peers_[member];
  if (!peer.error && !std::exchange(peer.is_active, true)) active_.push_back(&peer);
  return peer;
}

void Mailbox::start(Message& message) {
  if (error_) return finish(message, error_);
  message.place ? start_receive(message) : start_send(message);
}

void Mailbox::start_send(Message& message) {
  const auto [member, tag, label, bytes] = message.envelope;
  Peer& peer = activate(member);
  if (peer.error) return finish(message, peer.error);
  Header header{.kind = Kind::Eager, .label = label, .tag = tag, .bytes = bytes};
  if (bytes <= max_eager_bytes && cost_of(bytes) <= peer.credit) {
    peer.credit -= cost_of(bytes);
    return enqueue(peer, header, &message);
  }
  header.kind = Kind::Offer;
  header.number = ++peer.offers;
  peer.offered.emplace(header.number, &message);
  ++peer.listeners;
  enqueue(peer, header, nullptr);
}

void Mailbox::start_receive(Message& message) {
  const auto is_for_it = [&](const Arrival& arrival) { return fits(message, arrival.peer, arrival.header.tag); };
  if (const auto arrival = std::ranges::find_if(arrivals_, is_for_it); arrival != arrivals_.end()) {
    deliver(*arrival, message);
    arrivals_.erase(arrival);
  } else if (message.envelope.peer == Envelope::anyone) {
    if (lost_peers_ + 1 == std::ssize(peers_)) return finish(message, peers_[mesh_->own() == 0 ? 1 : 0]->error);
    for (int member = 0; member < std::ssize(peers_); ++member) {
      if (member != mesh_->own()) activate(member);
    }
    ++for_anyone_;
    receivers_.push_back(&message);
  } else {
    Peer& peer = activate(message.envelope.peer);
    if (peer.error) return finish(message, peer.error);
    ++peer.listeners;
    receivers_.push_back(&message);
  }
}

// Credit rides on what is sent anyway. So nothing reaches a peer that it does not wait for, and would have unread as it
// ends, which makes TCP drop what that peer has sent last.
void Mailbox::enqueue(Peer& peer, const Header& header, Message* message) {
  peer.outgoing.push_back({header, message});
  peer.outgoing.back().header.credit = std::exchange(peer.owed, 0);
}

bool Mailbox::pump() {
  bool has_moved = false;
  for (std::size_t index = 0; index < active_.size();) {
    Peer& peer = *active_[index];
    try {
      if (!peer.link) peer.link = mesh_->link(peer.member, Lane::Messages);
      if (peer.link) has_moved |= flush(peer);
      if (peer.link) has_moved |= drain(peer);
    } catch (const LinkClosed&) {
      fail(peer, std::make_exception_ptr(lost({mesh_->rank_of(peer.member)})));
    } catch (const std::exception&) {
      fail(peer, std::current_exception());
    }
    has_moved |= peer.error != nullptr;
    peer.is_active = !peer.error && (listens_to(peer) || !peer.outgoing.empty());
    if (peer.is_active) {
      ++index;
    } else {
      active_[index] = active_.back();
      active_.pop_back();
    }
  }
  return has_moved;
}

bool Mailbox::flush(Peer& peer) {
  bool has_moved = false;
  while (!peer.outgoing.empty()) {
    auto& [header, message] = peer.outgoing.front();
    std::array<iovec, 2> whole{{{&header, sizeof header}, {message ? message->data : nullptr, header.payload_bytes()}}};
    std::span<iovec> parts(whole);
    consume(parts, peer.written);
    const std::size_t bytes = peer.link->write(parts);
    has_moved |= bytes > 0;
    peer.written += bytes;
    if (peer.written < sizeof header + header.payload_bytes()) break;
    if (message) finish(*message);
    peer.written = 0;
    peer.outgoing.pop_front();
  }
  return has_moved;
}

bool Mailbox::drain(Peer& peer) {
  bool has_moved = false;
  while (listens_to(peer)) {
    const bool is_in_header = peer.read < sizeof(Header);
    const std::size_t offset = is_in_header ? peer.read : peer.read - sizeof(Header);
    auto* start = is_in_header    ? static_cast<void*>(&peer.header)
                  : peer.receiver ? peer.receiver->data
                                  : peer.early.data();
    const std::size_t wanted = (is_in_header ? sizeof(Header) : peer.header.payload_bytes()) - offset;
    const iovec part = start ? iovec{static_cast<std::byte*>(start) + offset, wanted} : discarding(wanted);
    const std::size_t bytes = peer.link->read({&part, 1});
    has_moved |= bytes > 0;
    peer.read += bytes;
    if (bytes < wanted) break;
    if (is_in_header) on_header(peer);
    if (peer.read == sizeof(Header) + peer.header.payload_bytes()) on_payload(peer);
  }
  return has_moved;
}

void Mailbox::on_header(Peer& peer) {
  const Header& header = peer.header;
  peer.credit += header.credit;
  if (header.kind == Kind::Take) {
    Message* sender = peer.offered.at(header.number);
    peer.offered.erase(header.number);
    --peer.listeners;
    enqueue(peer, {.kind = Kind::Payload, .bytes = sender->envelope.bytes}, sender);
  } else if (header.kind == Kind::Payload) {
    peer.receiver = peer.taken.at(0);
    peer.taken.pop_front();
    --peer.listeners;
  } else if (header.kind == Kind::Eager) {
    peer.receiver = take_receiver(peer, header);
    peer.receiver ? accept(peer, header, *peer.receiver) : peer.early.resize(header.bytes);
  }
}

void Mailbox::on_payload(Peer& peer) {
  peer.read = 0;
  if (peer.receiver) return finish(*std::exchange(peer.receiver, nullptr));
  if (peer.header.kind == Kind::Take) return;
  Arrival arrival{peer.member, peer.header, std::exchange(peer.early, {})};
  Message* receiver = take_receiver(peer, peer.header);
  receiver ? deliver(arrival, *receiver) : arrivals_.push_back(std::move(arrival));
}

Message* Mailbox::take_receiver(const Peer& peer, const Header& header) {
  const auto found =
      std::ranges::find_if(receivers_, [&](Message* one) { return fits(*one, peer.member, header.tag); });
  if (found == receivers_.end()) return nullptr;
  Message* receiver = *found;
  receivers_.erase(found);
  --(receiver->envelope.peer == Envelope::anyone ? for_anyone_ : peers_[peer.member]->listeners);
  return receiver;
}

void Mailbox::accept(Peer& peer, const Header& header, Message& receiver) {
  if (header.kind == Kind::Eager) peer.owed += cost_of(header.bytes);
  receiver.envelope = {peer.member, header.tag, header.label, header.bytes};
  try {
    receiver.data = receiver.place(receiver.envelope);
  } catch (const std::exception&) {
    receiver.error = std::current_exception();
  }
}

void Mailbox::deliver(Arrival& arrival, Message& receiver) {
  Peer& peer = activate(arrival.peer);
  accept(peer, arrival.header, receiver);
  if (arrival.header.kind == Kind::Eager) {
    if (receiver.data) std::ranges::copy(arrival.payload, static_cast<std::byte*>(receiver.data));
    return finish(receiver);
  }
  if (peer.error) return finish(receiver, peer.error);
  peer.taken.push_back(&receiver);
  ++peer.listeners;
  enqueue(peer, {.kind = Kind::Take, .number = arrival.header.number}, nullptr);
}

void Mailbox::finish(Message& message, const std::exception_ptr& error) {
  if (error) message.error = error;
  message.is_done = true;
  if (message.then) {
    posted_.erase(message.entry);
    if (!message.is_awaited) callbacks_.push_back(std::exchange(message.then, nullptr));
  }
  if (sleepers_ > 0) changed_.notify_all();
}

// A receive from anyone goes on while any peer is left, since one that has sent its last message may well end.
void Mailbox::fail(Peer& peer, const std::exception_ptr& error) {
  if (peer.error) return;
  peer.error = error;
  const bool is_last = ++lost_peers_ + 1 == std::ssize(peers_);
  if (is_last) for_anyone_ = 0;
  std::erase_if(receivers_, [&](Message* receiver) {
    const bool is_affected = is_last || receiver->envelope.peer == peer.member;
    if (is_affected) finish(*receiver, error);
    return is_affected;
  });
  for (const Outgoing& frame : std::exchange(peer.outgoing, {})) {
    if (frame.message) finish(*frame.message, error);
  }
  for (const auto& [number, sender] : std::exchange(peer.offered, {})) finish(*sender, error);
  for (Message* receiver : std::exchange(peer.taken, {})) finish(*receiver, error);
  if (peer.receiver) finish(*std::exchange(peer.receiver, nullptr), error);
}

void Mailbox::fail_all(const std::exception_ptr& error) {
  if (error_) return;
  error_ = error;
  for (Message* receiver : std::exchange(receivers_, {})) finish(*receiver, error);
  for (Peer* peer : std::exchange(active_, {})) fail(*peer, error);
  call_attendant();
}

}  // namespace idist::detail::shm
