#include "rendezvous/net/driver.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "rendezvous/net/address.hpp"
#include "rendezvous/protocol/codec.hpp"

namespace idistrun::net {

using namespace std::chrono_literals;

RendezvousDriver::RendezvousDriver(const boost::asio::any_io_executor& executor, Settings settings,
                                   std::unique_ptr<registry::Registry> registry, Handlers handlers)
    : executor_(executor),
      settings_(std::move(settings)),
      registry_(std::move(registry)),
      handlers_(std::move(handlers)),
      connections_(executor, settings_.search.secret, std::bind_front(&RendezvousDriver::on_connection, this)),
      alarm_(executor, [this] { handle(membership::Tick{}); }),
      node_0_alarm_(executor, [this] { give_up_on_node_0(); }) {}

void RendezvousDriver::start() {
  // A node that cannot have its secret says so before anybody waits for it.
  if (const Secret& secret = settings_.search.secret; secret.use == Secret::Use::always) secret.read();
  if (settings_.has_peer_port) settings_.membership.hello.peer_port = peer_port();
  if (settings_.expects_node_0_here) {
    constexpr auto wait = 5s;  // long enough for launchers that one script starts together
    node_0_alarm_.set(std::chrono::steady_clock::now() + wait);
    settings_.membership.quiet_start = wait;
  }
  const auto now = std::chrono::steady_clock::now();
  const auto delay = std::chrono::floor<membership::Duration>(now - made_);
  membership::Config& config = settings_.membership;
  config.time_of_day += delay;
  if (config.time_limit) *config.time_limit -= std::min(delay, *config.time_limit);
  machine_.emplace(config, now);
  handle(membership::Tick{});
}

void RendezvousDriver::handle(membership::Event event) {
  if (!machine_ || is_retired_) return;
  events_.push_back(std::move(event));
  if (events_.size() > 1) return;
  for (; !events_.empty(); events_.pop_front()) {
    if (is_retired_) continue;
    for (const auto& action : machine_->step(events_.front(), std::chrono::steady_clock::now())) {
      std::visit([this](const auto& each) { perform(each); }, action);
    }
  }
  alarm_.set(is_retired_ ? std::nullopt : machine_->deadline());
}

void RendezvousDriver::close(std::function<void()> done) {
  closed_ = std::move(done);
  if (!has_exited_ || is_retired_) perform(membership::Retire{});
}

void RendezvousDriver::perform(const membership::Retire& /*action*/) {
  is_retired_ = true;
  for (const auto* port : {&peer_port_, &job_port_}) {
    if (*port) (*port)->release(false);
  }
  if (closed_) connections_.drain(std::exchange(closed_, nullptr));
}

void RendezvousDriver::perform(const membership::AgentAction& action) {
  has_exited_ = has_exited_ || std::holds_alternative<membership::Exit>(action);
  handlers_.action(action);
}

void RendezvousDriver::fail(const std::string& reason) {
  if (has_exited_ || std::exchange(is_retired_, true)) return;
  perform(membership::Exit{membership::node_failure(membership::Finish::Kind::stated, reason)});
}

void RendezvousDriver::perform(const membership::Search& /*action*/) {
  // With one endpoint left to try, and that another job's, this would else call it without a pause.
  const auto pause = std::make_shared<boost::asio::steady_timer>(executor_, searches_ == 0 ? 0ms : 100ms);
  pause->async_wait([this, pause, turn = searches_++](boost::system::error_code /*error*/) {
    if (listening_) return handle(*listening_);
    const auto connected = [this](Greeted greeted) {
      const membership::Route route = route_of(greeted.socket);
      node_0_alarm_.set(std::nullopt);
      found_ = {connections_.adopt(std::move(greeted)), route};
      handle(*found_);
    };
    search(executor_, settings_.search, turn,
           {.progress = [this](const std::string& status) { handle(membership::StillSearching{status}); },
            .listening = std::bind_front(&RendezvousDriver::take_job_port, this),
            .connected = connected,
            .failed = std::bind_front(&RendezvousDriver::fail, this)});
  });
}

void RendezvousDriver::give_up_on_node_0() {
  fail(fmt::format(
      "this is not node 0, and {} leads only to this machine, where no node 0 has turned up\n    give every node the "
      "name of node 0 in --master-addr; if all run here, start node 0 first, or wait with --rdzv-conf timeout=900",
      join_host_port(settings_.search.host, settings_.search.port)));
}

void RendezvousDriver::on_connection(membership::Event event) {
  const auto* closed = std::get_if<membership::Closed>(&event);
  if (closed && closed->kind == membership::Closed::Kind::mismatch && found_ &&
      closed->connection == found_->connection) {
    const SearchPlan& plan = settings_.search;
    const std::string& host = plan.more_endpoints.empty() ? plan.host : found_->route.address;
    return fail(fmt::format("refused by {}: {}", join_host_port(host, found_->route.port), closed->how));
  }
  handle(std::move(event));
}

std::string RendezvousDriver::loopback() const {
  return is_loopback(settings_.search.host) ? without_localhost(settings_.search.host) : loopback_address;
}

void RendezvousDriver::perform(const membership::Dial& action) {
  const membership::Contact& contact = action.contact;
  if (contact.id == settings_.membership.hello.id)
    return connections_.call_self(action.connection, {loopback(), 0, loopback()});
  connections_.call(action.connection, contact.address.empty() ? loopback() : without_localhost(contact.address),
                    contact.port);
}

std::unique_ptr<Port> RendezvousDriver::open_port(Listener listener) {
  const auto launcher = [this](Greeted greeted, const std::string& payload) {
    node_0_alarm_.set(std::nullopt);
    membership::Message first = membership::decode(payload);
    const membership::Route route = route_of(greeted.socket);
    handle(membership::Received{connections_.adopt(std::move(greeted)), std::move(first), route});
  };
  return std::make_unique<Port>(
      std::move(listener), settings_.search.secret,
      Port::Handlers{
          .launcher = launcher, .store_client = handlers_.store_client, .warn = [this](const std::string& text) {
            perform(membership::Warn{{.kind = membership::Reason::Kind::other, .text = text}});
          }});
}

void RendezvousDriver::take_job_port(Listener listener, int endpoint) {
  if (is_retired_) return;
  listening_ = {listener.acceptor.local_endpoint().port(), endpoint};
  job_port_ = open_port(std::move(listener));
  handle(*listening_);
}

// Opens it on first use.
int RendezvousDriver::peer_port() {
  if (!peer_port_) peer_port_ = open_port(std::move(*try_listen(executor_, settings_.search.own_address(), 0)));
  return peer_port_->number();
}

int RendezvousDriver::store_port() { return job_port_ && job_port_->number() != 0 ? job_port_->number() : peer_port(); }

void RendezvousDriver::perform(const membership::TakePort& /*action*/) {
  const int port = found_ && settings_.search.more_endpoints.empty() ? found_->route.port : settings_.search.port;
  const bool is_the_endpoint =
      means_localhost(settings_.search.host) && !settings_.search.is_guess() && settings_.search.more_endpoints.empty();
  try {
    auto listener = try_listen(executor_, "", port);
    if (listener) take_job_port(std::move(*listener), is_the_endpoint ? 0 : membership::unstated);
  } catch (const RendezvousError&) {
    return;  // The peer port serves as well.
  }
}

// The connections that have been accepted on it stay open, and other launchers must still keep off it.
void RendezvousDriver::perform(const membership::LeavePortToRank0& /*action*/) {
  if (job_port_) job_port_->release(true);
}

void RendezvousDriver::perform(const membership::Exchange& action) {
  std::optional<registry::RegistryEntry> proposal;
  if (action.proposal) proposal = {action.version, membership::encode_entry(*action.proposal)};
  registry_->exchange(std::move(proposal), std::bind_front(&RendezvousDriver::on_exchanged, this));
}

void RendezvousDriver::on_exchanged(const registry::ExchangeResult& outcome) {
  membership::Exchanged event{.version = outcome.entry.version, .replaced = outcome.replaced, .error = outcome.error};
  bool is_hopeless = outcome.is_hopeless;
  try {
    if (event.error.empty() && event.version != 0) event.cluster_state = membership::decode_entry(outcome.entry.text);
  } catch (const ProtocolError&) {
    event.error =
        "the registry's entry for this job is from another version of idistrun; give this job another --rdzv-id";
    is_hopeless = true;
  }
  // A job that is running rides out whatever happens to the registry, for as long as its lease allows.
  if (is_hopeless && !has_exchanged_) return fail(event.error);
  has_exchanged_ = has_exchanged_ || event.error.empty();
  const std::string& stated = settings_.membership.hello.advertised_address;
  event.own_addresses = !stated.empty()                ? stated
                        : !outcome.own_address.empty() ? outcome.own_address
                                                       : fmt::format("{}", fmt::join(own_addresses(), ","));
  handle(std::move(event));
}

}  // namespace idistrun::net
