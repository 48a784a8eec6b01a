// The part of Replication that runs its connections, and moves parts over them.
#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <boost/asio/post.hpp>

#include "launcher/state/checksum.hpp"
#include "launcher/state/replication.hpp"

extern "C" {
#include <mbedtls/constant_time.h>
}

namespace idistrun::state {
namespace {

using Tcp = boost::asio::ip::tcp;

constexpr std::size_t greeting_limit = 256;
constexpr std::size_t spare_strangers = 256;

template <class Expected>
Expected as(Message message) {
  if (!std::holds_alternative<Expected>(message)) throw std::runtime_error("it sent a message out of turn");
  return std::get<Expected>(std::move(message));
}

}  // namespace

void Replication::start(Task<> task, std::string peer) {
  boost::asio::co_spawn(
      executor_, std::move(task),
      [self = shared_from_this(), peer = std::move(peer)](const std::exception_ptr& thrown) {
        try {
          if (thrown && !peer.empty()) std::rethrow_exception(thrown);
        } catch (const boost::system::system_error& error) {
          self->fail(fmt::format("the connection to {} has failed: {}", peer, error.code().message()));
        } catch (const std::exception& error) {
          self->fail(fmt::format("the connection to {} has failed: {}", peer, error.what()));
        }
      });
}

std::shared_ptr<Link> Replication::new_link(Tcp::socket socket) {
  if (is_closed_) throw RankLost("the generation is over");
  std::erase_if(links_, [](const auto& each) { return each.expired(); });
  auto link = std::make_shared<Link>(std::move(socket));
  links_.push_back(link);
  return link;
}

Task<std::shared_ptr<Link>> Replication::call(Address address) {
  auto link = new_link(Tcp::socket(executor_));
  co_await link->connect(address, token_);
  if (is_closed_) throw RankLost("the generation is over");
  co_return link;
}

void Replication::listen() {
  Tcp::endpoint endpoint(boost::asio::ip::make_address(settings_.own_address), 0);
  if (!settings_.stated_address.empty()) endpoint = {endpoint.protocol(), 0};
  acceptor_.open(endpoint.protocol());
  fcntl(acceptor_.native_handle(), F_SETFD, FD_CLOEXEC);
  acceptor_.bind(endpoint);
  acceptor_.listen();
  address_ = {settings_.stated_address.empty() ? settings_.own_address : settings_.stated_address,
              acceptor_.local_endpoint().port()};
  start(accept(), "other nodes");
}

Task<> Replication::accept() {
  while (acceptor_.is_open()) {
    boost::system::error_code error;
    Tcp::socket socket = co_await acceptor_.async_accept(net::into(error));
    if (error) {
      co_await net::pause(std::chrono::milliseconds(100));
      continue;
    }
    const auto link = new_link(std::move(socket));
    std::erase_if(strangers_, [](const auto& each) { return each.expired(); });
    if (strangers_.size() >= spare_strangers + assignment().node_count) {
      strangers_.front().lock()->close();
      strangers_.pop_front();
    }
    strangers_.push_back(link);
    start(serve(link), "");
  }
}

Task<> Replication::serve(std::shared_ptr<Link> link) {
  const std::string token = as<Greeting>(co_await link->receive(greeting_limit)).token;
  if (token.size() != token_.size() || mbedtls_ct_memcmp(token.data(), token_.data(), token.size()) != 0) co_return;
  std::erase_if(strangers_, [&](const auto& each) { return each.lock() == link; });
  std::optional<std::int64_t> member;
  try {
    while (true) {
      const Message message = co_await link->receive();
      if (const auto* put = std::get_if<Put>(&message)) {
        co_await store(link, *put);
      } else if (const auto* get = std::get_if<Get>(&message)) {
        co_await hand_out(link, *get);
      } else if (arbiter_) {
        if (const auto* inventory = std::get_if<Inventory>(&message)) {
          member = inventory->node;
          members_.push_back(link);
          if (gone_) link->send(Gone{*gone_});
        }
        tell_arbiter(message);
      }
    }
  } catch (const std::exception&) {
    link->close();
    if (member && !is_closed_) tell_arbiter(Gone{fmt::format("node {}", *member)});
  }
}

Task<> Replication::follow_arbiter(Address address) {
  listen();
  to_arbiter_ = co_await call(address);
  tell_arbiter(Inventory{assignment().node_rank, address_, holdings_.inventory(), settings_.is_newcomer});
  if (exited_rank_) note_exit(*exited_rank_);
  while (true) obey(co_await to_arbiter_->receive());
}

Task<> Replication::copy_to_next_node() {
  const std::vector<Address>& nodes = plan_.value().nodes;
  to_next_node_ = co_await call(nodes.at((assignment().node_rank + 1) % nodes.size()));
  notify();
  while (true) {
    const auto [name, error] = as<Stored>(co_await to_next_node_->receive());
    Round& round = rounds_[name];
    if (round.sum && round.sum->error.empty()) round.sum->error = error;
    --round.unstored;
    vote_if_ready(name);
  }
}

Task<> Replication::store(std::shared_ptr<Link> link, Put put) {
  const std::string& name = put.commit.name;
  // The sender may have heard the last verdict before us. Until we have, its buffer holds the commit that counts.
  co_await wait_until([&] { return plan_ && holdings_.next(name).facts.id == put.commit.id; });
  Part part{nullptr, put.size};
  std::string error;
  try {
    Part& kept = holdings_.next_part(name, put.part, put.size);
    kept.size = put.size;
    part = kept;
  } catch (const std::exception& refusal) {
    error = fmt::format("node {} has {}", assignment().node_rank, refusal.what());
  }
  co_await link->receive_part(part);
  link->send(Stored{name, error});
}

Task<> Replication::hand_out(std::shared_ptr<Link> link, Get get) {
  co_await wait_until([this] { return plan_.has_value(); });
  try {
    const Part part = co_await held_part(get.commit, get.part);
    link->send(Got{part.size}, part);
  } catch (const std::exception& error) {
    link->send(Got{0, error.what()});
  }
}

Task<Part> Replication::held_part(CommitFacts commit, std::int64_t number) {
  const Commit* held = holdings_.counted(commit.name);
  if (!held || held->facts.id != commit.id || !held->parts.contains(number))
    throw std::runtime_error("that commit is no longer kept");
  const Part part = held->parts.at(number);
  part.buffer->descriptor();
  Checksum checksum;
  std::string piece;
  for (std::int64_t offset = 0; offset < part.size && part.buffer->unchecked; offset += std::ssize(piece)) {
    read_piece(part, offset, piece);
    checksum.process_bytes(piece.data(), piece.size());
    co_await boost::asio::post(executor_, boost::asio::use_awaitable);
  }
  if (part.buffer->unchecked.value_or(checksum.checksum()) != checksum.checksum())
    throw std::runtime_error(part.buffer->path() + " is damaged; remove its commit's folder to do without that commit");
  part.buffer->unchecked.reset();
  co_return part;
}

Task<Part> Replication::fetch(CommitFacts commit, std::int64_t number) {
  const Plan& plan = plan_.value();
  const auto choice = std::ranges::find(plan.choices, commit.name, [](const Choice& each) { return each.commit.name; });
  const bool is_chosen = choice != plan.choices.end() && choice->commit.id == commit.id && !choice->is_lost;
  if (!is_chosen ||
      (number == shared_part ? choice->shared_holders.empty() : number < 0 || number >= commit.world_size))
    throw std::runtime_error("that commit has no such part");
  const auto& sharers = choice->shared_holders;
  const std::int64_t node =
      number == shared_part ? sharers[assignment().node_rank % sharers.size()] : choice->holders.at(number);
  try {
    const auto link = co_await call(plan.nodes.at(node));
    link->send(Get{commit, number});
    const Got got = as<Got>(co_await link->receive());
    if (!got.error.empty()) throw std::runtime_error(fmt::format("on node {}: {}", node, got.error));
    const Part part{std::make_shared<Buffer>(), got.size};
    part.buffer->reserve(part.size);
    co_await link->receive_part(part);
    co_return part;
  } catch (const boost::system::system_error& error) {
    throw RankLost(fmt::format("the connection to node {} has failed: {}", node, error.code().message()));
  }
}

}  // namespace idistrun::state
