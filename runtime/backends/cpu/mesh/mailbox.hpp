// A member's messages. Those between two members with one tag are received in the order of sending. Whoever waits for
// a message moves all of them, and a thread of the mailbox's own does while nobody spins. Safe from any thread.
//
// A small message is sent at once, as long as the receiver has credit left to keep it. Any other is offered first, and
// sent once a receive has taken the offer.
#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <memory>
#include <mutex>

#include "runtime/backends/cpu/mesh/mesh.hpp"
#include "runtime/backends/cpu/shm/backoff.hpp"
#include "runtime/backends/message.hpp"
#include "runtime/backends/waiting.hpp"

namespace idist::detail::shm {

class Mailbox {
 public:
  static constexpr std::size_t max_under_way = 65536;
  static constexpr std::size_t max_eager_bytes = 128 << 10;
  // How much one member may send to another ahead of its receives.
  static constexpr std::size_t credit_bytes = 512 << 10;

  // Its thread keeps it until close().
  static std::shared_ptr<Mailbox> open(std::shared_ptr<Mesh> mesh, bool may_spin);

  // Starts the message and waits for it. Throws its error.
  void transfer(Message& message, const WaitPolicy& wait_policy);
  // `message` must live until its `then` is called, which happens on any thread.
  void post(Message& message);
  // Returns once a message that was posted is done. A timeout fails all messages, for good.
  void wait(Message& message, const WaitPolicy& wait_policy);
  // Fails all messages, for good, and lets go of the mesh.
  void close(const std::exception_ptr& error);
  // Those that were posted and are not done: whether each is a send, and its peer.
  std::vector<std::pair<bool, int>> under_way();

 private:
  enum class Kind : std::uint8_t { Eager, Offer, Take, Payload };
  struct Header {
    Kind kind;
    std::uint16_t label;
    std::int32_t tag;
    std::uint32_t number;  // of an offer
    std::uint32_t credit;  // returned
    std::uint64_t bytes;

    std::size_t payload_bytes() const { return kind == Kind::Eager || kind == Kind::Payload ? bytes : 0; }
  };
  struct Outgoing {
    Header header;
    Message* message;  // that is done when this has been written
  };
  // An eager message or an offer that no receive has taken yet.
  struct Arrival {
    int peer;
    Header header;
    std::vector<std::byte> payload;
  };
  struct Peer {
    int member;
    Link* link = nullptr;
    std::exception_ptr error;
    bool is_active = false;
    // Its messages that wait for it to say something.
    std::size_t listeners = 0;

    std::deque<Outgoing> outgoing;
    std::size_t written = 0;  // of the first
    std::size_t credit = credit_bytes;
    std::uint32_t offers = 0;
    std::map<std::uint32_t, Message*> offered;

    std::deque<Message*> taken;  // whose payloads come in this order
    std::size_t owed = 0;        // credit
    Header header{};
    std::size_t read = 0;  // of the header, and then of its payload
    Message* receiver = nullptr;
    std::vector<std::byte> early;  // the payload, if there is no receiver
  };
  using Lock = std::unique_lock<std::mutex>;

  Mailbox(std::shared_ptr<Mesh> mesh, bool may_spin);

  Peer& activate(int member);
  void start(Message& message);
  void start_send(Message& message);
  void start_receive(Message& message);
  void await(Lock& lock, Message& message, const WaitPolicy& wait_policy);
  void sleep(Lock& lock, const Message& message, std::chrono::milliseconds timeout);
  // The attendant is the mailbox's own thread.
  void attend(Lock& lock, const Message* own, Backoff::Clock::time_point deadline);
  void call_attendant() const { mesh_->bell(Lane::Messages).ring(); }
  void sweep(Sleeper& sleeper);

  // These return whether any bytes have moved.
  bool pump();
  bool flush(Peer& peer);
  bool drain(Peer& peer);
  bool listens_to(const Peer& peer) const {
    return peer.listeners > 0 || peer.read > 0 || for_anyone_ > 0 || is_sweeping_;
  }
  void on_header(Peer& peer);
  void on_payload(Peer& peer);
  void enqueue(Peer& peer, const Header& header, Message* message);
  Message* take_receiver(const Peer& peer, const Header& header);
  void accept(Peer& peer, const Header& header, Message& receiver);
  void deliver(Arrival& arrival, Message& receiver);

  void finish(Message& message, const std::exception_ptr& error = nullptr);
  void fail(Peer& peer, const std::exception_ptr& error);
  void fail_all(const std::exception_ptr& error);
  void call_back(Lock& lock);

  std::mutex mutex_;
  std::shared_ptr<Mesh> mesh_;  // Null once closed.
  const Backoff backoff_;       // as each wait begins
  std::exception_ptr error_;
  std::vector<std::unique_ptr<Peer>> peers_;  // by member, made at first use
  std::vector<Peer*> active_;
  int lost_peers_ = 0;
  std::deque<Message*> receivers_;
  std::size_t for_anyone_ = 0;  // of receivers_
  std::list<Arrival> arrivals_;

  std::list<Message*> posted_;
  std::deque<std::function<void()>> callbacks_;  // to be called without the mutex
  std::size_t sleepers_ = 0;
  std::condition_variable changed_;
  std::thread::id attendant_;
  bool is_sweeping_ = false;
  Backoff::Clock::time_point next_sweep_{};
};

}  // namespace idist::detail::shm
