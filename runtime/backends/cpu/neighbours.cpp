#include "runtime/backends/cpu/neighbours.hpp"

#include <poll.h>
#include <sys/random.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <idist/error.hpp>
#include <map>
#include <system_error>

#include "runtime/base/bytes.hpp"
#include "runtime/base/unix_socket.hpp"

namespace idist::detail::shm {
namespace {

using Token = std::array<std::uint64_t, 2>;

std::string address_of(const Token& token) {
  return "idist/shm/" + std::to_string(token[0]) + "-" + std::to_string(token[1]);
}

// Each descriptor travels with the number of the member that it belongs to.
void send_file(const Descriptor& connection, const Descriptor& file, int member) {
  if (!unix_socket::send(connection.get(), bytes_of(member), {file.get()})) {
    throw_errno("passing memory to another rank");
  }
}

enum class Fault : std::uint8_t { None, OfAnother, Own };

bool is_hang_up(const std::exception& error) {
  const auto* failed = dynamic_cast<const std::system_error*>(&error);
  return failed && (failed->code() == std::errc::connection_reset || failed->code() == std::errc::broken_pipe);
}

class NodeDiscovery {
 public:
  NodeDiscovery(const std::vector<int>& ranks, int own, const Gather& gather, std::chrono::milliseconds timeout)
      : ranks_(ranks), own_(own), gather_(gather), timeout_(timeout) {}

  Neighbourhood run(const Network& network) {
    const std::vector<Token> tokens = on_all([&] { return listen(); });
    std::vector<int> leaders = on_all([&] { return connect_to_leader(tokens); });
    for (int member = 0; member < std::ssize(leaders); ++member) {
      // Its first choice was too busy to accept.
      if (leaders.at(leaders[member]) != leaders[member]) leaders[member] = member;
    }
    for (int member = 0; member < std::ssize(leaders); ++member) {
      if (leaders[member] == leaders[own_]) members_.push_back(member);
    }
    std::unique_ptr<Node> node;
    on_all([&] {
      node = leaders[own_] == own_ ? lead() : follow();
      return node->size();
    });
    node->segment().decide_on_spinning();
    Topology topology(leaders);
    std::optional<Listeners> listeners;
    auto contacts = on_all([&] { return listeners.emplace(topology, own_, network).contact; }, "listen");
    return {std::move(node),
            std::make_shared<Mesh>(std::move(topology), ranks_, own_, std::move(*listeners), std::move(contacts))};
  }

 private:
  // Returns every member's result of `stage`. If it failed anywhere, all say why, and none is left waiting.
  template <class Stage, class Value = std::invoke_result_t<Stage>>
  std::vector<Value> on_all(const Stage& stage, const std::string& aim = "share memory") {
    struct Outcome {
      Value value{};
      Fault fault = Fault::None;
    } own;
    std::array<char, 200> reason{};
    try {
      own.value = stage();
    } catch (const std::exception& error) {
      own.fault = is_hang_up(error) ? Fault::OfAnother : Fault::Own;
      std::string_view(error.what()).copy(reason.data(), reason.size() - 1);
      connections_.clear();
      listener_ = Descriptor();
    }
    std::vector<Outcome> outcomes(ranks_.size());
    gather_(&own, outcomes.data(), sizeof own);
    if (const auto worst = std::ranges::max_element(outcomes, {}, &Outcome::fault); worst->fault != Fault::None) {
      std::vector<decltype(reason)> reasons(ranks_.size());
      gather_(&reason, reasons.data(), sizeof reason);
      const auto member = worst - outcomes.begin();
      throw Error("rank " + std::to_string(ranks_[member]) + " cannot " + aim + ": " + reasons[member].data());
    }
    std::vector<Value> values(outcomes.size());
    std::ranges::transform(outcomes, values.begin(), &Outcome::value);
    return values;
  }

  Token listen() {
    Token token{};
    if (::getrandom(&token, sizeof token, 0) != sizeof token) throw_errno("getrandom");
    listener_ = unix_socket::listen(address_of(token));
    if (!listener_) throw_errno("listening on a Unix socket");
    return token;
  }

  int connect_to_leader(const std::vector<Token>& tokens) {
    for (int member = 0; member < own_; ++member) {
      Descriptor connection = unix_socket::connect(address_of(tokens[member]));
      if (!connection || !unix_socket::own_peer(connection.get())) continue;
      connections_.push_back(std::move(connection));
      return member;
    }
    return own_;
  }

  std::pair<int, Descriptor> receive_file(const Descriptor& connection) const {
    pollfd wanted{.fd = connection.get(), .events = POLLIN};
    const auto limit = static_cast<int>(std::min<std::int64_t>(timeout_.count(), INT_MAX));
    while (::poll(&wanted, 1, limit) < 0 && errno == EINTR) continue;
    auto received = unix_socket::receive(connection.get(), sizeof(int));
    if (!received || !received->attached) {
      errno = !received ? ETIMEDOUT : received->text.empty() ? ECONNRESET : EMFILE;
      throw_errno("taking memory from another rank");
    }
    return {value_at<int>(received->text.data()), std::move(received->attached)};
  }

  // Every member has connected by now.
  std::unique_ptr<Node> lead() {
    if (members_.size() > ShmSegment::max_members) {
      throw Error("a node has more than " + std::to_string(ShmSegment::max_members) + " members of one group");
    }
    Descriptor segment = ShmSegment::make_file(static_cast<int>(members_.size()));
    std::map<int, Descriptor> heaps;
    connections_.clear();
    while (connections_.size() + 1 < members_.size()) {
      Descriptor connection(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
      if (!connection) throw_errno("accepting another rank's call");
      if (!unix_socket::own_peer(connection.get())) continue;
      heaps.insert(receive_file(connection));
      connections_.push_back(std::move(connection));
    }
    for (const Descriptor& connection : connections_) {
      // Waiting for each answer keeps the socket's buffer from filling.
      const auto hand = [&](const Descriptor& file, int member) {
        send_file(connection, file, member);
        receive_file(connection);
      };
      hand(segment, own_);
      hand(Heap::of_this_process().file(), own_);
      for (const auto& [member, heap] : heaps) hand(heap, member);
    }
    return make_node(std::move(segment), std::move(heaps));
  }

  std::unique_ptr<Node> follow() {
    const Descriptor& connection = connections_.front();
    const auto answer = [&] { send_file(connection, Heap::of_this_process().file(), own_); };
    answer();
    Descriptor segment = receive_file(connection).second;
    std::map<int, Descriptor> heaps;
    for (answer(); heaps.size() < members_.size(); answer()) heaps.insert(receive_file(connection));
    return make_node(std::move(segment), std::move(heaps));
  }

  std::unique_ptr<Node> make_node(Descriptor segment, std::map<int, Descriptor> heaps) const {
    std::vector<int> ranks;
    std::vector<std::shared_ptr<PeerHeap>> peers;
    for (const int member : members_) {
      ranks.push_back(ranks_[member]);
      peers.push_back(member == own_ ? nullptr : PeerHeap::open(std::move(heaps.at(member))));
    }
    const auto position = static_cast<int>(std::ranges::find(members_, own_) - members_.begin());
    return std::make_unique<Node>(ShmSegment(std::move(segment), std::move(ranks), position), std::move(peers));
  }

  const std::vector<int>& ranks_;
  int own_;
  const Gather& gather_;
  std::chrono::milliseconds timeout_;
  Descriptor listener_;
  std::vector<Descriptor> connections_;  // To the leader, or a leader's to the others.
  std::vector<int> members_;             // Of this node.
};

}  // namespace

Neighbourhood meet_neighbours(const std::vector<int>& ranks, int own, const Gather& gather, const Network& network,
                              std::chrono::milliseconds timeout) {
  return NodeDiscovery(ranks, own, gather, timeout).run(network);
}

}  // namespace idist::detail::shm
