#include "rendezvous/net/search.hpp"

#include <fmt/format.h>
#include <poll.h>
#include <strings.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "rendezvous/net/address.hpp"
#include "rendezvous/net/coroutine.hpp"
#include "rendezvous/net/dial.hpp"

namespace idistrun::net {
namespace {

using namespace std::chrono_literals;
using Hosting = SearchPlan::Hosting;

constexpr auto first_retry = 10ms;
constexpr auto longest_retry = 500ms;
// The other ports are seldom ours, and whoever has them should seldom be bothered.
constexpr auto first_port_only = 1s;

bool is_own_name(const SearchPlan& plan) {
  const std::string& own = plan.own_hostname;
  return strcasecmp(plan.host.c_str(), own.c_str()) == 0 ||
         strcasecmp(plan.host.c_str(), own.substr(0, own.find('.')).c_str()) == 0;
}

bool has_caller(Listener& listener) {
  pollfd entry{.fd = listener.acceptor.native_handle(), .events = POLLIN};
  return poll(&entry, 1, 0) > 0;
}

class EndpointSearch {
 public:
  EndpointSearch(asio::any_io_executor executor, SearchPlan plan, int turn, SearchHandlers handlers)
      : executor_(std::move(executor)), plan_(std::move(plan)), turn_(turn), handlers_(std::move(handlers)) {
    endpoints_.emplace_back(plan_.host, plan_.port);
    endpoints_.insert(endpoints_.end(), plan_.more_endpoints.begin(), plan_.more_endpoints.end());
    turn_to(0);
  }

  static asio::awaitable<void> run(std::unique_ptr<EndpointSearch> self) {
    try {
      if (self->plan_.is_alone()) co_return self->listen_alone();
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
    const std::string address = plan_.own_address();
    auto listener = try_listen(executor_, address, plan_.port);
    if (!listener && plan_.hosting == Hosting::alone_any_port) listener = try_listen(executor_, address, 0);
    if (!listener) {
      throw RendezvousError(
          fmt::format("port {} is in use by another idistrun job; choose another port, or give none and get a free one",
                      plan_.port));
    }
    handlers_.listening(std::move(*listener), 0);
  }

  void turn_to(std::size_t index) {
    plan_.host = without_localhost(endpoints_[index].first);
    plan_.port = endpoints_[index].second;
  }

  asio::awaitable<bool> attempt() {
    const bool is_list = endpoints_.size() > 1;
    std::vector<std::vector<std::string>> addresses(endpoints_.size());
    for (std::size_t index = 0; index < endpoints_.size(); ++index) {
      turn_to(index);
      // A node knows its own name, whatever the name service makes of it.
      const bool named = is_own_name(plan_) || (plan_.hosting == Hosting::always && !is_list);
      if (named && !is_loopback(plan_.host) && plan_.hosting != Hosting::never) {
        addresses[index].emplace_back(loopback_address);
      } else {
        addresses[index] = co_await look_up(plan_.host);
      }
      const bool owner =
          named || std::ranges::any_of(addresses[index], [](const auto& a) { return interface_of(a).has_value(); });
      if (owner && plan_.hosting != Hosting::never) {
        if (take_port(static_cast<int>(index))) co_return true;
      } else if (plan_.hosting == Hosting::if_called && !offer_ && !is_list) {
        make_offer();
      }
    }
    turn_to(0);
    if (is_list && plan_.hosting == Hosting::always && take_port(-1)) co_return true;

    for (std::size_t step = 0; step < endpoints_.size(); ++step) {
      const std::size_t index = (turn_ + step) % endpoints_.size();
      turn_to(index);
      const bool connected = co_await call_around(std::move(addresses[index]));
      if (connected) co_return true;
    }
    if (!offer_ || !has_caller(*offer_)) co_return false;
    handlers_.listening(std::move(*offer_), 0);
    co_return true;
  }

  bool take_port(int endpoint) {
    offer_.reset();
    auto listener = listen();
    if (listener) handlers_.listening(std::move(*listener), endpoint);
    return listener.has_value();
  }

  std::vector<int> ports() const {
    std::vector<int> all{plan_.port};
    all.insert(all.end(), plan_.more_ports.begin(), plan_.more_ports.end());
    return all;
  }

  // Everywhere, since the other nodes may have this one's name where it has "localhost". Nothing if another launcher
  // has the port that may be this job's.
  std::optional<Listener> listen() const {
    const std::vector<int> choices = ports();
    for (const int port : choices) {
      try {
        auto listener = try_listen(executor_, "", port);
        if (listener || plan_.hosting != Hosting::always) return listener;
      } catch (const RendezvousError&) {
        if (port == choices.back()) throw;
      }
    }
    return std::nullopt;
  }

  asio::awaitable<bool> call_around(std::vector<std::string> addresses) {
    for (const int port : ports()) {
      if (port != plan_.port && std::chrono::steady_clock::now() < began_ + first_port_only) break;
      for (std::size_t next = 0, next_host = 0; !offer_ || !has_caller(*offer_); ++next) {
        // Each further name is looked up only when those before it have failed.
        while (next == addresses.size() && port == plan_.port && next_host < plan_.more_hosts.size()) {
          for (std::string& address : co_await look_up(plan_.more_hosts[next_host++])) {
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
      offer_ = try_listen(executor_, "", plan_.port);
    } catch (const RendezvousError&) {
      offer_.reset();  // The address is not ours, so the port here probably does not matter.
    }
  }

  asio::awaitable<std::vector<std::string>> look_up(std::string host) {
    error_code is_name;
    asio::ip::make_address(host, is_name);
    if (is_name && !std::exchange(looked_up_, true)) report("is being looked up");
    std::vector<std::string> addresses = co_await resolve(host);
    if (addresses.empty() && host == plan_.host) report("has a name that does not resolve here");
    co_return addresses;
  }

  asio::awaitable<bool> call(std::string address, int port) {
    using Result = Dialled::Result;
    if (!std::exchange(called_, true)) report("does not answer");
    // Perhaps the caller is ourselves, through a forwarded address.
    const std::function<bool()> is_called = [this] { return offer_ && has_caller(*offer_); };
    const auto socket = std::make_shared<Socket>(executor_);
    Dialled dialled = co_await dial(socket, address, port, plan_.secret, is_called);
    const Result result = dialled.result;
    if (dialled.connection) {
      offer_.reset();
      handlers_.connected(std::move(*dialled.connection));
    } else if (result == Result::mismatch || (result == Result::other_job && !plan_.is_guess())) {
      throw RendezvousError(fmt::format("refused by {}: {}", name(), dialled.detail));
    } else if (result == Result::stranger && !plan_.is_guess()) {
      throw RendezvousError(name() + " is in use by another program; choose another port");
    } else if (port == plan_.port && result == Result::other_job) {
      report("refuses this node: " + dialled.detail);
    } else if (result == Result::mute) {
      report("accepts connections but does not answer as idistrun; another program may have the port");
    } else if (port == plan_.port && result == Result::refused) {
      report("is not listening");
    } else if (port == plan_.port && result == Result::silent) {
      report("does not answer; a firewall may be in the way");
    } else if (port == plan_.port && result == Result::unreachable) {
      report("cannot be reached: " + dialled.detail);
    }
    co_return result == Result::greeted;
  }

  std::string name() const { return join_host_port(plan_.host, plan_.port); }
  void report(const std::string& state) const { handlers_.progress(name() + " " + state); }

  asio::any_io_executor executor_;
  SearchPlan plan_;  // with the endpoint whose turn it is
  std::vector<std::pair<std::string, int>> endpoints_;
  std::size_t turn_;
  SearchHandlers handlers_;
  std::optional<Listener> offer_;
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  bool looked_up_ = false;
  bool called_ = false;
};

}  // namespace

std::string SearchPlan::own_address() const {
  return is_alone() && means_localhost(host) ? without_localhost(host) : "";
}

void search(const asio::any_io_executor& executor, SearchPlan plan, int turn, SearchHandlers handlers) {
  spawn(executor,
        EndpointSearch::run(std::make_unique<EndpointSearch>(executor, std::move(plan), turn, std::move(handlers))));
}

}  // namespace idistrun::net
