#include "launcher/pmix/server.hpp"

#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <system_error>
#include <utility>

#include "launcher/pmix/fence.hpp"
#include "launcher/process/spawn.hpp"
#include "rendezvous/net/socket_owner.hpp"

namespace idistrun::pmix {
namespace {

// We learn of its death from its channel or from its connections, in either order.
constexpr const char* helper_lost = "the helper process has ended or hung up";

}  // namespace

Server::Server(const boost::asio::any_io_executor& executor, Layout layout, Connect connect)
    : layout_(std::move(layout)), connect_(std::move(connect)), port_(executor) {
  const int first = layout_.first_rank(layout_.node_rank);
  for (int rank = first; rank < first + layout_.node_size(); ++rank) ranks_.emplace(rank, Rank());
}

void Server::start(Handlers handlers) {
  handlers_ = std::move(handlers);
  port_.accept(std::bind_front(&Server::admit, shared_from_this()));
}

void Server::admit(Client::Socket socket) {
  const auto inode = net::owners_socket(socket);
  if (!inode || clients_.size() >= services::pmi_connections_per_worker * ranks_.size()) return;
  const auto client = std::make_shared<Client>(std::move(socket), layout_.name_space);
  clients_.insert(client);
  const std::weak_ptr weak = client;
  const auto greeted = [this, weak, inode](std::uint32_t rank) { join(weak.lock(), static_cast<int>(rank), *inode); };
  client->start({greeted, [this, weak] { on_dropped(weak.lock()); }, [this, weak] { forget(weak.lock()); }});
}

void Server::on_dropped(const ClientPointer& client) {
  catch_up();
  const auto rank = std::ranges::find(ranks_, client, [](const auto& each) { return each.second.client; });
  rank != ranks_.end() && rank->second.fate.under_way ? fail(rank->second.world, helper_lost) : forget(client);
}

void Server::forget(const ClientPointer& client) {
  client->close();
  clients_.erase(client);
  end_finished_worlds();
}

void Server::join(const ClientPointer& client, int rank, std::uint64_t inode) {
  catch_up();
  if (!ranks_.contains(rank)) return forget(client);
  Rank& state = ranks_.at(rank);
  // Both would map the same files as their shared memory.
  if (state.fate.under_way && !state.client->has_hung_up()) {
    return handlers_.failed(
        rank,
        "has a second process in MPI_Init, and Open MPI allows one at a time; keep MPI out of "
        "child processes, such as a DataLoader's, or add --no-pmi to let each be an MPI job of its own");
  }
  if (state.fate.under_way) remove_segment(rank);
  // libpmix 3 calls again if it has waited 4 s for an answer.
  const bool calls_again = state.client && !state.client->is_passed_through();
  if (calls_again) clients_.erase(state.client);
  state.client = client;
  state.fate.under_way = true;
  const int number = calls_again ? state.world : ++state.world;
  const auto [world, is_new] = worlds_.try_emplace(number);
  world->second.clients[rank] = client;
  is_new ? begin(number, inode) : pass_through(world->second);
}

// The peers of a process that has ended without MPI_Finalize may still write to its file, which the next would take
// over.
void Server::remove_segment(int rank) const {
  const std::string ending = fmt::format(".{}", rank - ranks_.begin()->first);
  std::error_code error, ignored;
  for (std::filesystem::directory_iterator each(layout_.folder, error), end; each != end; each.increment(error)) {
    const std::filesystem::path& path = each->path();
    if (path.extension() == ending && path.stem().string().find("_segment.") != std::string::npos) {
      std::filesystem::remove(path, ignored);
    }
  }
}

void Server::begin(int number, std::uint64_t inode) {
  handlers_.began();
  if (!connect_) return;
  if (!has_folder_ && mkdir(layout_.folder.c_str(), S_IRWXU) != 0) {
    return fail(number, fmt::format("cannot make {}: {}", layout_.folder, std::generic_category().message(errno)));
  }
  has_folder_ = true;
  World& world = worlds_.at(number);
  try {
    world.helper = std::make_shared<HelperLink>(port_.get_executor(), layout_, installation_behind(inode));
  } catch (const std::system_error& error) {
    return fail(number, process::explain(error));
  }
  world.helper->listen(
      {.heard = std::bind_front(&Server::hear, this, number), .ended = [this, number] { fail(number, helper_lost); }});
}

void Server::hear(int number, const Message& message) {
  switch (message.kind) {
    case Message::Kind::ready:
      worlds_.at(number).ready = message;
      return pass_through(worlds_.at(number));
    case Message::Kind::fence:
      return enter_fence(number, message.data);
    case Message::Kind::log:
      // libpmix has words of its own too.
      handlers_.logged(ranks_.contains(message.rank) ? message.rank : ranks_.begin()->first, message.data);
      return worlds_.at(number).helper->send({Message::Kind::log});
    case Message::Kind::finalized:
      ranks_.at(message.rank).fate.under_way = false;
      return;
    case Message::Kind::aborted:
      if (Fate& fate = ranks_.at(message.rank).fate; !fate.abort_code) {
        fate.abort_code = services::abort_exit_code(message.number);
      }
      return handlers_.aborted(message.rank);
  }
}

void Server::enter_fence(int number, const std::string& data) {
  if (data.size() > fence_limit(layout_)) {
    return fail(number, fmt::format("this node's ranks share {} bytes, and the limit is {}; select fewer transports",
                                    data.size(), fence_limit(layout_)));
  }
  World& world = worlds_.at(number);
  if (!world.store) world.store = connect_();
  // The store is closed when the world ends, so this always finds it.
  fence(*world.store, layout_, fmt::format("pmix/{}/{}", number, world.fences++), data, [&world](std::string all) {
    world.has_met = true;
    world.helper->send({.kind = Message::Kind::fence, .data = std::move(all)});
  });
}

void Server::pass_through(World& world) {
  if (!world.ready) return;
  for (const auto& [_, client] : world.clients) {
    if (client->is_passed_through() || client->has_hung_up()) continue;
    client->pass_through(world.ready->number, world.ready->data);
  }
}

void Server::catch_up() {
  for (const auto& [_, world] : worlds_) {
    if (world.helper) world.helper->catch_up();
  }
}

void Server::fail(int number, const std::string& reason) {
  const World& world = worlds_.at(number);
  const std::string said = world.helper ? world.helper->last_words() : "";
  handlers_.failed(world.clients.begin()->first, fmt::format("uses MPI through PMIx, which could not be served: {}{}{}",
                                                             reason, said.empty() ? "" : ", and said: ", said));
}

// libpmix needs no help with the fences of a single node.
std::optional<int> Server::waiting_rank() const {
  for (const auto& [_, world] : worlds_) {
    const bool is_whole = world.ready && world.clients.size() == ranks_.size();
    if (is_whole && (world.has_met || layout_.node_sizes.size() == 1)) continue;
    for (const auto& [rank, client] : world.clients) {
      if (!client->has_hung_up()) return rank;
    }
  }
  return std::nullopt;
}

Server::Fate Server::fate_of(int rank) {
  catch_up();
  return ranks_.at(rank).fate;
}

void Server::wind_down() {
  is_winding_down_ = true;
  end_finished_worlds();
}

void Server::end_finished_worlds() {
  catch_up();
  std::erase_if(worlds_, [this](const auto& entry) {
    const World& world = entry.second;
    const auto has_left = [this](const auto& each) {
      return each.second->has_hung_up() && (each.second->is_passed_through() || is_winding_down_);
    };
    const bool is_finished =
        (is_winding_down_ || world.clients.size() == ranks_.size()) && std::ranges::all_of(world.clients, has_left);
    if (is_finished) end(world);
    return is_finished;
  });
}

void Server::end(const World& world) {
  for (const auto& [_, client] : world.clients) {
    client->close();
    clients_.erase(client);
  }
  if (world.store) world.store->close();
  if (world.helper) world.helper->close();
}

void Server::close() {
  port_.close();
  for (const ClientPointer& client : std::exchange(clients_, {})) client->close();
  for (const auto& [_, world] : std::exchange(worlds_, {})) end(world);
  std::error_code kept;
  if (std::exchange(has_folder_, false)) std::filesystem::remove_all(layout_.folder, kept);
}

}  // namespace idistrun::pmix
