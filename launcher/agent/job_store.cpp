#include "launcher/agent/job_store.hpp"

#include <algorithm>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>
#include <chrono>
#include <utility>
#include <vector>

#include "launcher/cli/text.hpp"
#include "launcher/config/hosts.hpp"
#include "rendezvous/net/address.hpp"

namespace idistrun::agent {

// Finds a name for MASTER_ADDR that leads, from this node, to an address that is known to work.
class MasterName : public std::enable_shared_from_this<MasterName> {
 public:
  using Done = std::function<void(const std::optional<std::string>& name)>;

  MasterName(const boost::asio::any_io_executor& executor, std::string address, bool listens_everywhere)
      : address_(std::move(address)),
        listens_everywhere_(listens_everywhere),
        resolver_(executor),
        timeout_(executor) {}

  // Calls `done` with the first that fits, perhaps at once. A slow name service is not waited for.
  void choose(std::vector<std::string> names, Done done) {
    names_ = std::move(names);
    done_ = std::move(done);
    timeout_.expires_after(std::chrono::seconds(3));
    timeout_.async_wait([self = shared_from_this()](boost::system::error_code /*error*/) { self->finish({}); });
    try_next();
  }

  void cancel() {
    done_ = nullptr;
    timeout_.cancel();
  }

  // Where the first name that resolved leads, whether or not it fits.
  const std::string& first_address() const { return first_address_; }

 private:
  void try_next() {
    if (names_.empty()) return finish({});
    boost::system::error_code is_name;
    const auto literal = boost::asio::ip::make_address(names_.front(), is_name);
    if (!is_name) return take_if_it_fits({net::without_localhost(literal.to_string())});
    const auto resolved = [self = shared_from_this()](boost::system::error_code /*error*/, const auto& results) {
      std::vector<std::string> addresses;
      for (const auto& each : results) addresses.push_back(each.endpoint().address().to_string());
      self->take_if_it_fits(addresses);
    };
    resolver_.async_resolve(names_.front(), "0", boost::asio::ip::tcp::resolver::numeric_service, resolved);
  }

  // Clients try a name's addresses in order, and would hang at one that is silent. This machine's own refuse at once.
  void take_if_it_fits(const std::vector<std::string>& addresses) {
    if (!done_) return;
    if (first_address_.empty() && !addresses.empty()) first_address_ = addresses.front();
    const bool fits = !addresses.empty() && (addresses.front() == address_ ||
                                             (net::interface_of(address_) && net::interface_of(addresses.front()) &&
                                              (listens_everywhere_ || std::ranges::count(addresses, address_) > 0)));
    if (fits) return finish(names_.front());
    names_.erase(names_.begin());
    try_next();
  }

  void finish(const std::optional<std::string>& name) {
    timeout_.cancel();
    if (done_) std::exchange(done_, nullptr)(name);
  }

  std::string address_;
  bool listens_everywhere_;
  boost::asio::ip::tcp::resolver resolver_;
  boost::asio::steady_timer timeout_;
  std::vector<std::string> names_;
  std::string first_address_;
  Done done_;
};

JobStore::JobStore(const boost::asio::any_io_executor& executor, const job::JobSpec& spec, Handlers handlers)
    : executor_(executor),
      spec_(spec),
      handlers_(std::move(handlers)),
      gate_(executor, {spec.rendezvous.trusts_network, spec.rendezvous.store_networks},
            {.admit = [this](net::Socket socket) { server_->serve(std::move(socket)); },
             .send = handlers_.send,
             .warn = handlers_.warn}),
      alarm_(executor, [this] { ask(); }),
      jax_port_(executor) {}

void JobStore::begin(const membership::Launch& launch, job::RankAssignment assignment, Ready ready) {
  const membership::Start& start = launch.start;
  launch_ = launch;
  assignment_ = std::move(assignment);
  assignment_.master_addr = assignment_.store_address = launch.route.address;
  assignment_.master_port = assignment_.store_port = start.store_port;
  ready_ = std::move(ready);
  has_location_ = false;
  // On every node, since a script's own tcp:// URL may name the endpoint where that is not node 0.
  server_.emplace(handlers_.warn);
  gate_.begin_generation(start.node_count);
  requests_.clear();
  if (start.place.node_rank != start.store_node) return ask();
  jax_port_.renew();
  session_ = std::to_string(std::chrono::system_clock::now().time_since_epoch() / std::chrono::nanoseconds(1));
  take_request(start.store_node, own_request());
}

void JobStore::ask() {
  if (has_location_ || !ready_) return;
  alarm_.set(std::chrono::steady_clock::now() + std::chrono::seconds(1));  // a broken connection loses notes
  handlers_.send({launch_.start.store_node, own_request()});
}

membership::StoreRequest JobStore::own_request() const {
  const std::string& address = launch_.route.own_address;
  std::string host = spec_.rendezvous.local_address.empty() ? address : spec_.rendezvous.local_address;
  // torch-tpu takes any colon for the start of the port.
  if (config::is_ipv6(host)) host = spec_.hostname;
  return {address, spec_.rendezvous.max_nodes == 1 ? "localhost" : host, spec_.tpu.has_value()};
}

void JobStore::take_request(int node_rank, const membership::StoreRequest& request) {
  const bool is_new = requests_.insert_or_assign(node_rank, request).second;
  const bool has_all = std::ssize(requests_) >= launch_.start.node_count;
  if (has_all || !request.needs_hosts) answer(node_rank);
  if (!has_all || !is_new) return;
  for (const auto& [other, earlier] : requests_) {
    if (earlier.needs_hosts && other != node_rank) answer(other);
  }
}

void JobStore::answer(int node_rank) {
  const job::RendezvousSpec& nodes = spec_.rendezvous;
  Location location{.port = handlers_.port(),
                    .address = launch_.route.own_address,
                    .stated_address = nodes.max_nodes == 1 ? "" : nodes.local_address,
                    .host = spec_.hostname,
                    .jax_port = jax_port_.number(),
                    .session = session_};
  if (requests_.at(node_rank).needs_hosts) {
    for (const auto& [_, request] : requests_) location.hosts.push_back(request.host);
  }
  if (node_rank != launch_.start.place.node_rank) return handlers_.send({node_rank, std::move(location)});
  if (!has_location_ && ready_) take(location);
}

void JobStore::hear(const membership::Note& note) {
  if (!server_) return;
  gate_.hear(note);
  if (const auto* request = std::get_if<membership::StoreRequest>(&note.body)) {
    gate_.note_node(note.from, request->address);
    take_request(note.from, *request);
  }
  if (const auto* location = std::get_if<Location>(&note.body); location && !has_location_ && ready_) take(*location);
}

void JobStore::take(const Location& location) {
  has_location_ = true;
  assignment_.jax_port = location.jax_port;
  assignment_.tpu_slice = {location.hosts, location.session};
  const auto& [start, route] = launch_;
  const job::RendezvousSpec& nodes = spec_.rendezvous;
  const bool is_static = nodes.backend == job::RendezvousSpec::Backend::fixed;
  const bool is_at_coordinator = start.store_node == start.coordinator.node_rank;
  // Nobody can vouch for a connection whose source is rewritten, as on the way through a service's virtual address.
  const bool is_masked = !route.is_near && start.seen_address != route.own_address && !nodes.trusts_network;
  const bool goes_by_route = is_at_coordinator && !is_masked;
  const bool takes_stated = !location.stated_address.empty() && !(is_static && is_at_coordinator && start.serves_store);

  assignment_.master_addr = assignment_.store_address = goes_by_route ? route.address : location.address;
  assignment_.store_port = goes_by_route && !takes_stated && route.port != 0 ? route.port : location.port;
  assignment_.master_port = start.serves_store ? assignment_.store_port : start.store_port;
  if (takes_stated) assignment_.master_addr = cli::lower_case(location.stated_address);
  if (goes_by_route && !route.is_near) {
    gate_.note_forwarding({assignment_.store_address, assignment_.store_port}, {start.reached_address, location.port});
  }

  const bool listens_everywhere = nodes.max_nodes > 1 || !net::means_localhost(nodes.host);
  naming_ = std::make_shared<MasterName>(executor_, assignment_.store_address, listens_everywhere);
  naming_->choose(takes_stated ? std::vector<std::string>() : names_for(location),
                  std::bind_front(&JobStore::take_name, this));
}

// Best first. PyTorch logs an error if the host in a script's own tcp:// URL is not spelled as MASTER_ADDR is.
std::vector<std::string> JobStore::names_for(const Location& location) const {
  const std::string& stated = spec_.rendezvous.stated_host;
  const bool is_all_local = net::is_loopback(assignment_.store_address);
  std::vector<std::string> names;
  // Rank 0 may hand MASTER_ADDR to other machines, and no URL can hold a bare IPv6 address.
  if (!stated.empty() && !config::is_ipv6(stated) && (is_all_local || !net::means_localhost(stated))) {
    names.push_back(cli::lower_case(stated));
  }
  if (config::is_ipv6(assignment_.store_address))
    names.push_back(is_all_local ? "localhost" : cli::lower_case(location.host));
  return names;
}

void JobStore::take_name(const std::optional<std::string>& name) {
  assignment_.master_addr = name.value_or(assignment_.master_addr);
  // A node that listens at an address which is not its own has it forwarded, also for its own workers' URLs.
  const membership::Start& start = launch_.start;
  const bool is_listener = start.place.node_rank == start.coordinator.node_rank && start.node_count > 1;
  if (is_listener && spec_.rendezvous.node_rank == 0 && !name && !naming_->first_address().empty()) {
    gate_.note_forwarding({naming_->first_address(), spec_.rendezvous.port},
                          {assignment_.store_address, assignment_.store_port});
  }
  stop_waiting();
}

bool JobStore::stop_waiting() {
  if (!ready_) return false;
  if (naming_) naming_->cancel();
  std::exchange(ready_, nullptr)(assignment_);
  return true;
}

void JobStore::close() {
  gate_.close();
  jax_port_.release();
  server_.reset();
}

}  // namespace idistrun::agent
