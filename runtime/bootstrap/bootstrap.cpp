#include "runtime/bootstrap/bootstrap.hpp"

#include <c10/util/ScopeExit.h>
#include <fcntl.h>

#include <cstring>
#include <filesystem>
#include <future>
#include <idist/error.hpp>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "runtime/backends/describe_ranks.hpp"
#include "runtime/backends/errors.hpp"
#include "runtime/base/variables.hpp"
#include "runtime/bootstrap/announcement.hpp"
#include "runtime/supervision/warning.hpp"

namespace idist::detail {

// A FileStore removes its file when the last rank destroys it, by when a quicker rank may be using the name again.
class StoreFile : public c10d::FileStore {
 public:
  using FileStore::FileStore;
  ~StoreFile() override {
    if (is_removed_by_rank_0) path_.clear();
  }

  void stop_expecting_others() { numWorkers_ = 0; }

  bool is_removed_by_rank_0 = false;
};

namespace {

using namespace std::chrono_literals;

// FileStore appends to whatever it is given, and reads lengths from it unchecked.
void require_store_file(const std::string& path) {
  const Descriptor file(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0644));
  std::array<char, 13> start{};
  const ssize_t length = file.get() < 0 ? -1 : ::read(file.get(), start.data(), start.size());
  if (length < 0) throw Error("cannot open " + path + ", where the ranks meet: " + std::strerror(errno));
  if (!std::string_view("\x09\0\0\0refcount/", start.size()).starts_with({start.data(), std::size_t(length)})) {
    throw Error(path + " holds other data; file:// needs the name of a file that does not exist");
  }
}

// torchrun keeps its store across restarts. Its restart count would tell them apart, but differs between nodes.
std::string attempt_of(const Placement& placement) {
  const auto restarts = environment_variable(variables::restart_count).value_or("0");
  return restarts == "0" || !placement.is_one_node() || environment_variable(variables::generation) ? "" : restarts;
}

std::shared_ptr<c10d::Store> serve(Endpoint& endpoint, std::chrono::milliseconds timeout) {
  Descriptor listener = listen_at(endpoint);
  const c10d::TCPStoreOptions options{.port = static_cast<std::uint16_t>(endpoint.port),
                                      .isServer = true,
                                      .waitWorkers = false,
                                      .timeout = timeout,
                                      .masterListenFd = listener.release()};
  return to_shared(
      c10::make_intrusive<c10d::TCPStore>(is_loopback(endpoint.host) ? endpoint.host : "localhost", options));
}

}  // namespace

Bootstrap::Bootstrap(const BootstrapMethod& method, const Placement& placement, const std::string& backend,
                     std::chrono::milliseconds timeout, const std::function<void(const Bootstrap&)>& connect)
    : rank_(placement.rank), timeout_(timeout) {
  const auto* address = std::get_if<via::AtAddress>(&method);
  const auto* file = std::get_if<via::InFile>(&method);
  std::optional<Announcement> announcement;
  if (std::holds_alternative<via::AsAnnounced>(method)) announcement = Announcement::choose(placement, timeout);
  const std::string where = address        ? " at " + address->endpoint.text()
                            : file         ? " in " + file->path
                            : announcement ? " through " + announcement->medium
                                           : "";
  const std::string who = "rank " + std::to_string(rank_) + " of " + std::to_string(placement.size);
  std::promise<void> met;
  [[maybe_unused]] const auto reminder = std::async(std::launch::async, [&, is_over = met.get_future()] {
    if (is_over.wait_for(20s) != std::future_status::ready)
      notify(who + " is still waiting for the other ranks" + where);
  });
  const auto cancel_reminder = c10::make_scope_exit([&] { met.set_value(); });
  try {
    if (announcement) {
      Endpoint own{placement.is_one_node() ? loopback_address : outward_address()};
      if (rank_ == 0) server_ = serve(own, timeout);
      open_store(via::AtAddress{announcement->share(own, timeout), /*launcher_serves=*/true}, placement);
    } else {
      open_store(method, placement);
    }
    claim_rank(method, placement, backend);
    connect(*this);
    // Every rank that uses this library has counted itself before it connected.
    has_foreign_ranks_ = store_->add(session_ + "joined", 0) < placement.size;
    if (file_) file_->is_removed_by_rank_0 = !has_foreign_ranks_;
  } catch (const std::exception& error) {
    if (file_) file_->stop_expecting_others();
    if (dynamic_cast<const Error*>(&error)) throw;
    const std::string missing = missing_ranks(placement.size);
    throw CommunicationError("initialize: " + who + " could not meet the others" + where + ": " +
                             (missing.empty() ? summary_of(error) : missing + " did not join in time") +
                             (file ? "; if that file is stale, left by an earlier job, remove it" : ""));
  }
}

Bootstrap::Bootstrap(c10d::Store& store, const Placement& placement)
    : rank_(placement.rank),
      network_(choose_network(placement.is_one_node(), environment_variable(variables::master_addr))),
      store_(to_shared(c10::intrusive_ptr<c10d::Store>::reclaim_copy(&store))),
      prefix_("idist/sync/" + std::to_string(store.add("idist/syncs/" + std::to_string(rank_), 1))) {}

void Bootstrap::open_store(const BootstrapMethod& method, const Placement& placement) {
  const auto* address = std::get_if<via::AtAddress>(&method);
  network_ = choose_network(placement.is_one_node(), address ? std::optional(address->endpoint.host) : std::nullopt);
  if (address) {
    Endpoint endpoint = address->endpoint;
    if (rank_ == 0 && !address->launcher_serves) server_ = serve(endpoint, timeout_);
    // A Python rank 0 counts its clients, which numWorkers has this one announce.
    const c10d::TCPStoreOptions options{
        .port = static_cast<std::uint16_t>(endpoint.port), .numWorkers = placement.size, .timeout = timeout_};
    store_ = to_shared(c10::make_intrusive<c10d::TCPStore>(endpoint.host, options));
  } else if (const auto* file = std::get_if<via::InFile>(&method)) {
    require_store_file(file->path);
    const auto opened = c10::make_intrusive<StoreFile>(std::filesystem::absolute(file->path), placement.size);
    file_ = opened.get();
    store_ = to_shared(opened);
  } else {
    store_ = to_shared(c10::make_intrusive<c10d::HashStore>());
  }
  store_->setTimeout(timeout_);
}

// A launcher's store outlives a context, so each new one takes the keys of a new session. The first process to find its
// rank claimed moves everyone on to the next. Any other store starts empty, and there a claimed rank is a mistake.
void Bootstrap::claim_rank(const BootstrapMethod& method, const Placement& placement, const std::string& backend) {
  const auto* address = std::get_if<via::AtAddress>(&method);
  const bool is_reused = address && address->launcher_serves;
  const std::string attempt = is_reused ? attempt_of(placement) : "";
  const std::string counter = "idist/" + attempt + ".session";
  for (std::string session = store_->compareSet(counter, "", "0");;
       session = store_->compareSet(counter, session, std::to_string(std::stoi(session) + 1))) {
    session_ = c10::str("idist/", attempt, ".", session, "/");
    prefix_ = session == "0" && attempt.empty() ? "default_pg" : session_;
    if (store_->add(session_ + "rank/" + std::to_string(rank_), 1) == 1) break;
    if (is_reused) continue;
    const std::string twice = "two processes are rank " + std::to_string(rank_);
    throw Error(file_ ? file_->getPath() + " is stale, left by an earlier job, or " + twice + "; remove the file"
                      : twice + "; give each its own, and each job its own port");
  }
  store_->add(session_ + "joined", 1);

  const std::string own = "backend " + backend + " and world size " + std::to_string(placement.size);
  if (const std::string first = store_->compareSet(session_ + "terms", "", own); first != own) {
    throw MismatchError("rank " + std::to_string(rank_) + " has " + own + ", but a rank before it had " + first +
                        (file_ ? "; if " + file_->getPath() + " is stale, left by an earlier job, remove it" : ""));
  }
}

std::string Bootstrap::missing_ranks(int size) const try {
  std::vector<int> missing;
  for (int rank = 0; !session_.empty() && rank < size; ++rank) {
    if (!store_->check({session_ + "rank/" + std::to_string(rank)})) missing.push_back(rank);
  }
  return missing.empty() ? "" : describe_ranks(missing);
} catch (const std::exception&) {
  return "";  // The store has gone too.
}

c10::intrusive_ptr<c10d::Store> Bootstrap::store_for(int group, const std::string& prefix) const {
  auto store = c10::intrusive_ptr<c10d::Store>::reclaim_copy(store_.get());
  const std::array<std::string, 4> prefixes = {prefix_, "0/", group == 0 ? "" : std::to_string(group) + "/", prefix};
  for (const std::string& one : prefixes) {
    if (!one.empty()) store = c10::make_intrusive<c10d::PrefixStore>(one, store);
  }
  return store;
}

void Bootstrap::close() {
  server_.reset();
  if (rank_ == 0 && file_ && file_->is_removed_by_rank_0) ::unlink(file_->getPath().c_str());
  file_ = nullptr;
}

}  // namespace idist::detail
