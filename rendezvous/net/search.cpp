#include "rendezvous/net/search.hpp"

#include <fmt/format.h>
#include <poll.h>
#include <strings.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "rendezvous/net/address.hpp"
#include "rendezvous/net/coroutine.hpp"

namespace idistrun::net {
namespace {

using namespace std::chrono_literals;
using asio::ip::tcp;
using Hosting = Meeting::Hosting;

constexpr auto first_retry = 10ms;
constexpr auto longest_retry = 500ms;
constexpr auto call_patience = 5s;
// The other ports are seldom ours, and whoever has them should seldom be bothered.
constexpr auto first_port_only = 1s;
const std::string loopback = "127.0.0.1";

bool is_own_name(const Meeting& meeting) {
  const std::string& own = meeting.own_hostname;
  return strcasecmp(meeting.host.c_str(), own.c_str()) == 0 ||
         strcasecmp(meeting.host.c_str(), own.substr(0, own.find('.')).c_str()) == 0;
}

bool has_caller(Listener& listener) {
  pollfd entry{.fd = listener.acceptor.native_handle(), .events = POLLIN};
  return poll(&entry, 1, 0) > 0;
}

class Search {
 public:
  Search(asio::any_io_executor executor, Meeting meeting, SearchHandlers handlers)
      : executor_(std::move(executor)), meeting_(std::move(meeting)), handlers_(std::move(handlers)) {
    if (meeting_.host == "localhost") meeting_.host = loopback;
  }

  static asio::awaitable<void> run(std::unique_ptr<Search> self) {
    try {
      if (self->meeting_.hosting == Hosting::alone || self->meeting_.hosting == Hosting::alone_any_port) {
        self->listen_alone();
        co_return;
      }
      for (auto delay = first_retry;; delay = std::min(2 * delay, longest_retry)) {
        const bool found = co_await self->attempt();
        if (found) break;
        co_await pause(delay);
      }
    } catch (const RendezvousError& error) {
      self->handlers_.failed(error.what());
    }
  }

 private:
  void listen_alone() {
    auto listener = try_listen(executor_, loopback, meeting_.port);
    if (!listener && meeting_.hosting == Hosting::alone_any_port) listener = try_listen(executor_, loopback, 0);
    if (!listener) {
      throw RendezvousError(
          fmt::format("port {} is in use by another idistrun job; choose another port, or give none and get a free one",
                      meeting_.port));
    }
    handlers_.listening(std::move(*listener));
  }

  asio::awaitable<bool> attempt() {
    std::vector<std::string> addresses;
    // A node knows its own name, whatever the name service makes of it.
    const bool named = is_own_name(meeting_) || meeting_.hosting == Hosting::always;
    if (named && !is_loopback(meeting_.host) && meeting_.hosting != Hosting::never) {
      addresses.push_back(loopback);
    } else {
      addresses = co_await resolve(meeting_.host);
    }

    const bool owner =
        named || std::ranges::any_of(addresses, [](const auto& a) { return interface_of(a).has_value(); });
    if (owner && meeting_.hosting != Hosting::never) {
      offer_.reset();
      // A name that resolves to loopback here may well be this machine's real address elsewhere.
      const bool confined = is_loopback(meeting_.host) && meeting_.hosting != Hosting::always;
      if (auto listener = listen(confined ? meeting_.host : "")) {
        handlers_.listening(std::move(*listener));
        co_return true;
      }
    } else if (meeting_.hosting == Hosting::if_called && !offer_) {
      make_offer();
    }

    const bool connected = co_await call_around(std::move(addresses));
    if (connected) co_return true;
    if (!offer_ || !has_caller(*offer_)) co_return false;
    handlers_.listening(std::move(*offer_));
    co_return true;
  }

  std::vector<int> ports() const {
    std::vector<int> all{meeting_.port};
    all.insert(all.end(), meeting_.more_ports.begin(), meeting_.more_ports.end());
    return all;
  }

  // Nothing if another launcher has the port that may be this job's.
  std::optional<Listener> listen(const std::string& address) const {
    const std::vector<int> choices = ports();
    for (const int port : choices) {
      try {
        auto listener = try_listen(executor_, address, port);
        if (listener || meeting_.hosting != Hosting::always) return listener;
      } catch (const RendezvousError&) {
        if (port == choices.back()) throw;
      }
    }
    return std::nullopt;
  }

  asio::awaitable<bool> call_around(std::vector<std::string> addresses) {
    for (const int port : ports()) {
      if (port != meeting_.port && std::chrono::steady_clock::now() < began_ + first_port_only) break;
      for (std::size_t next = 0, next_host = 0; !offer_ || !has_caller(*offer_); ++next) {
        // Each further name is looked up only when those before it have failed.
        while (next == addresses.size() && port == meeting_.port && next_host < meeting_.more_hosts.size()) {
          for (std::string& address : co_await resolve(meeting_.more_hosts[next_host++])) {
            if (std::ranges::count(addresses, address) == 0) addresses.push_back(std::move(address));
          }
        }
        if (next == addresses.size()) break;
        const bool connected = co_await call(addresses[next], port);
        if (connected) co_return true;
      }
    }
    co_return false;
  }

  void make_offer() {
    try {
      offer_ = try_listen(executor_, "", meeting_.port);
    } catch (const RendezvousError&) {
      offer_.reset();  // The address is not ours, so the port here probably does not matter.
    }
  }

  asio::awaitable<std::vector<std::string>> resolve(std::string host) {
    std::vector<std::string> addresses;
    error_code error;
    if (asio::ip::make_address(host, error); !error) {
      addresses.push_back(host);
      co_return addresses;
    }
    if (!looked_up_) report("is being looked up");
    looked_up_ = true;
    tcp::resolver resolver(executor_);
    const std::string service = "0";
    const auto results = co_await resolver.async_resolve(host, service, tcp::resolver::numeric_service, into(error));
    for (const auto& result : results) addresses.push_back(result.endpoint().address().to_string());
    if (addresses.empty() && host == meeting_.host) report("has a name that does not resolve here");
    co_return addresses;
  }

  asio::awaitable<bool> call(std::string address, int port) {
    const auto socket = std::make_shared<Socket>(executor_);
    asio::steady_timer patience(executor_, call_patience);
    patience.async_wait([socket](error_code cancelled) {
      if (!cancelled) socket->close(cancelled);
    });

    error_code error;
    const tcp::endpoint endpoint(asio::ip::make_address(address), static_cast<asio::ip::port_type>(port));
    if (!called_) report("does not answer");
    called_ = true;
    co_await socket->async_connect(endpoint, into(error));
    // TCP lets a socket connect to itself, when its own port happens to be the one that nobody listens on.
    if (!error && socket->local_endpoint(error) == endpoint) error = asio::error::connection_refused;
    if (error) {
      const bool silent = error == asio::error::operation_aborted;
      if (port != meeting_.port) co_return false;
      report(error == asio::error::connection_refused ? "is not listening"
             : silent                                 ? "does not answer; a firewall may be in the way"
                                                      : "cannot be reached: " + error.message());
      co_return false;
    }
    if (offer_ && has_caller(*offer_)) co_return false;  // perhaps ourselves, through a forwarded address

    Session session(Session::Side::member, meeting_.secret);
    socket->send(asio::buffer(session.greeting()), 0, error);
    std::array<char, 64> buffer;
    try {
      while (!error && !greeted(session)) {
        const std::size_t size = co_await socket->async_read_some(asio::buffer(buffer), into(error));
        session.feed({buffer.data(), size});
      }
    } catch (const RendezvousError&) {
      if (!meeting_.is_guess()) throw;
      co_return false;
    }
    if (error || !socket->is_open()) {
      report("accepts connections but does not answer as idistrun; another program may have the port");
      co_return false;
    }
    offer_.reset();
    handlers_.connected({std::move(*socket), std::move(session)});
    co_return true;
  }

  bool greeted(Session& session) const {
    try {
      return session.greeted();
    } catch (const Mismatch& mismatch) {
      throw RendezvousError(fmt::format("refused by {}: {}", name(), mismatch.what()));
    } catch (const ProtocolError&) {
      throw RendezvousError(name() + " is in use by another program; choose another port");
    }
  }

  std::string name() const { return join_host_port(meeting_.host, meeting_.port); }
  void report(const std::string& state) const { handlers_.progress(name() + " " + state); }

  asio::any_io_executor executor_;
  Meeting meeting_;
  SearchHandlers handlers_;
  std::optional<Listener> offer_;
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  bool looked_up_ = false;
  bool called_ = false;
};

}  // namespace

void Meeting::move_on(int wrong_port) {
  if (!more_hosts.empty()) {
    more_hosts.push_back(std::exchange(host, more_hosts.front()));
    more_hosts.erase(more_hosts.begin());
  }
  if (more_ports.empty()) return;
  more_ports.insert(more_ports.begin(), port);
  std::ranges::stable_partition(more_ports, [&](int each) { return each != wrong_port; });
  port = more_ports.front();
  more_ports.erase(more_ports.begin());
}

void search(const asio::any_io_executor& executor, Meeting meeting, SearchHandlers handlers) {
  spawn(executor, Search::run(std::make_unique<Search>(executor, std::move(meeting), std::move(handlers))));
}

}  // namespace idistrun::net
