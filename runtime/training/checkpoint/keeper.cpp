#include "runtime/training/checkpoint/keeper.hpp"

#include <poll.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <idist/training/checkpoint_error.hpp>

#include "runtime/base/unix_socket.hpp"
#include "runtime/supervision/agent_link.hpp"

namespace idist::detail {

std::unique_ptr<Keeper> Keeper::connect(const std::string& key) {
  Descriptor socket = call_agent();
  if (!socket || !unix_socket::send(socket.get(), "K")) return nullptr;
  auto keeper = std::make_unique<Keeper>(std::move(socket), key);
  keeper->ask_for_facts();
  return keeper->facts_.status == "off" ? nullptr : std::move(keeper);
}

void Keeper::ask_for_facts() {
  const nlohmann::json answer = ask({{"do", "open"}, {"program", program_invocation_short_name}, {"key", key_}});
  facts_ = {answer.at("status"),
            answer.value("from_disk", false),
            answer.value("step", std::int64_t{0}),
            answer.value("world_size", 0),
            answer.at("rank"),
            answer.at("ranks"),
            answer.at("local_rank"),
            answer.at("local_ranks")};
}

Mapping Keeper::read(int part) { return map_attached(ask({{"do", "read"}, {"part", part}}).at("size"), MAP_PRIVATE); }

std::span<char> Keeper::reserve(bool is_shared, std::size_t size) {
  std::int64_t& next = is_shared ? next_shared_ : next_own_;
  if (!buffers_.contains(next) || buffers_.at(next).size < size) {
    const nlohmann::json answer = ask({{"do", "reserve"}, {"shared", is_shared}, {"size", size}});
    next = answer.at("buffer");
    buffers_[next] = map_attached(answer.at("capacity"), MAP_SHARED);
  }
  return buffers_.at(next).bytes().first(size);
}

bool Keeper::commit(std::int64_t step, std::size_t own_size, std::size_t shared_size, std::uint32_t fingerprint) {
  const std::int64_t own = std::exchange(next_own_, 0), shared = std::exchange(next_shared_, 0);
  const nlohmann::json answer = ask({{"do", "commit"},
                                     {"step", step},
                                     {"own_size", own_size},
                                     {"shared_size", shared_size},
                                     {"fingerprint", fingerprint}});
  next_own_ = answer.at("own");
  next_shared_ = answer.at("shared");
  std::erase_if(buffers_, [&](const auto& each) {
    return each.first != own && each.first != shared && each.first != next_own_ && each.first != next_shared_;
  });
  return !answer.at("differs").get<bool>();
}

void Keeper::refuse(std::int64_t step, const std::string& reason) {
  constexpr std::size_t reason_limit = 1000;
  next_own_ = next_shared_ = 0;
  buffers_.clear();
  ask({{"do", "commit"},
       {"step", step},
       {"own_size", 0},
       {"shared_size", 0},
       {"fingerprint", 0},
       {"error", "rank " + std::to_string(facts_.rank) + " cannot commit: " + reason.substr(0, reason_limit)}});
}

nlohmann::json Keeper::ask(const nlohmann::json& request) {
  constexpr std::size_t piece = 512;
  constexpr const char* is_over = "the launcher has ended this generation";
  if (!unix_socket::send(socket_.get(), request.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n"))
    throw CommunicationError(is_over);
  std::string line;
  while (!line.ends_with('\n')) {
    pollfd readable{.fd = socket_.get(), .events = POLLIN};
    ::poll(&readable, 1, -1);
    auto received = unix_socket::receive(socket_.get(), piece);
    if (!received) continue;
    if (received->text.empty()) throw CommunicationError(is_over);
    line += received->text;
    if (received->attached) attached_ = std::move(received->attached);
  }
  nlohmann::json answer = nlohmann::json::parse(line);
  if (answer.contains("rank_lost")) throw CommunicationError(answer.at("error"));
  if (answer.contains("error")) throw CheckpointError(answer.at("error"));
  return answer;
}

Mapping Keeper::map_attached(std::size_t size, int flags) {
  const Descriptor memory = std::move(attached_);
  if (!memory)
    throw CheckpointError("this process has too many open files to take the state's memory; raise ulimit -n");
  void* start = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, memory.get(), 0);
  if (start == MAP_FAILED) throw CheckpointError(std::string("cannot map the state's memory: ") + std::strerror(errno));
  // A forked child would keep it in use after the agent has let it go.
  ::madvise(start, size, MADV_DONTFORK);
  return {{static_cast<char*>(start), [size](char* data) { ::munmap(data, size); }}, size};
}

}  // namespace idist::detail
