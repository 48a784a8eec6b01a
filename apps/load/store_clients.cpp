// Ranks that meet through a TCPStore. On bare epoll, so that as much of the time as possible is the server's.
#include <fmt/format.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <iostream>
#include <limits>
#include <span>
#include <system_error>
#include <vector>

#include "apps/load/loads.hpp"
#include "launcher/process/descriptor.hpp"
#include "rendezvous/services/tcpstore/request.hpp"

namespace idistrun::load {
namespace {

using services::blob;
using services::bytes_of;
using services::StoreOp;

// More would overflow the listen queue, and the kernel's retries after a second would then be all that is measured.
constexpr int unanswered_limit = 1024;
constexpr int timeout_ms = 60'000;

void check(bool succeeded, const char* call) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), call);
}

template <class Value>
void set_option(int socket, int level, int name, Value value) {
  check(setsockopt(socket, level, name, &value, sizeof value) == 0, "setsockopt");
}

// connect() prefers even ports and bind() odd ones, and each turns slow when its half is used up.
process::Descriptor connect_to(int port, bool binds) {
  process::Descriptor connection(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
  set_option(connection.get(), IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(connection.get(), SOL_SOCKET, SO_LINGER,
             linger{1, 0});  // or the next run would find the ports in TIME_WAIT
  const sockaddr_in from{AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  const sockaddr_in to{AF_INET, htons(static_cast<std::uint16_t>(port)), {htonl(INADDR_LOOPBACK)}};
  if (binds) check(bind(connection.get(), reinterpret_cast<const sockaddr*>(&from), sizeof from) == 0, "bind");
  check(connect(connection.get(), reinterpret_cast<const sockaddr*>(&to), sizeof to) == 0, "connect");
  return connection;
}

std::string key_of(int rank) { return blob(fmt::format("/default_pg/0/address/{}", rank)); }
std::string address_of(int rank) { return blob(fmt::format("{:0128}", rank)); }
std::string add_one(const std::string& key) { return bytes_of(StoreOp::add) + blob(key) + bytes_of<std::int64_t>(1); }
std::string wait_for(const std::string& key) { return bytes_of(StoreOp::wait) + bytes_of<std::uint64_t>(1) + key; }

class Ranks {
 public:
  Ranks(int port, int count) : port_(port), count_(count) { clients_.reserve(count); }

  void run() {
    std::array<epoll_event, 256> events{};
    while (finished_ < count_) {
      while (std::ssize(clients_) < std::min(count_, answered_ + unanswered_limit)) connect_next();
      const int ready = epoll_wait(epoll_.get(), events.data(), events.size(), timeout_ms);
      if (ready == 0) throw std::runtime_error(fmt::format("{} clients got no answer for 60 s", count_ - finished_));
      check(ready > 0 || errno == EINTR, "epoll_wait");
      for (const epoll_event& event : std::span(events).first(std::max(ready, 0)))
        read(static_cast<int>(event.data.u32));
    }
  }

 private:
  // The answer that a client awaits.
  enum class Stage { ping, check_in, peer, address, arrival, barrier, finished };
  struct Client {
    process::Descriptor connection;
    Stage stage = Stage::ping;
    std::string inbox;
  };

  void connect_next() {
    const int rank = static_cast<int>(clients_.size());
    clients_.push_back({connect_to(port_, rank % 2 == 1)});
    epoll_event event{EPOLLIN, {.u32 = static_cast<std::uint32_t>(rank)}};
    check(epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, clients_[rank].connection.get(), &event) == 0, "epoll_ctl");
    send(rank, std::string(services::validation));
    send(rank, bytes_of(StoreOp::ping) + bytes_of(rank));
  }

  void send(int rank, const std::string& request) {
    check(::send(clients_[rank].connection.get(), request.data(), request.size(), MSG_NOSIGNAL) == std::ssize(request),
          "send");
  }

  void read(int rank) {
    Client& client = clients_[rank];
    std::array<char, 256> buffer;
    const ssize_t size = recv(client.connection.get(), buffer.data(), buffer.size(), 0);
    if (size <= 0) throw std::runtime_error(fmt::format("the server closed the connection of client {}", rank));
    client.inbox.append(buffer.data(), size);
    if (!take_answer(rank, client.inbox)) return;
    client.inbox.clear();
    client.stage = static_cast<Stage>(static_cast<int>(client.stage) + 1);
  }

  // Returns false if more of it is to come. Otherwise it makes the client's next requests.
  bool take_answer(int rank, const std::string& answer) {
    const int peer = (rank + 1) % count_;
    const std::string released(1, '\0'), last = blob("/barrier/last_worker");
    switch (clients_[rank].stage) {
      case Stage::ping:
        if (!is_whole(answer, bytes_of(rank))) return false;
        ++answered_;
        send(rank, add_one("init/"));
        return true;
      case Stage::check_in:
        if (answer.size() < sizeof(std::int64_t)) return false;
        send(rank, bytes_of(StoreOp::set) + key_of(rank) + address_of(rank));
        send(rank, wait_for(key_of(peer)));
        return true;
      case Stage::peer:
        if (!is_whole(answer, released)) return false;
        send(rank, bytes_of(StoreOp::get) + key_of(peer));
        return true;
      case Stage::address:
        if (!is_whole(answer, address_of(peer))) return false;
        ++arrived_;
        send(rank, add_one("/barrier"));
        return true;
      case Stage::arrival:
        if (answer.size() < sizeof(std::int64_t)) return false;
        if (answer == bytes_of<std::int64_t>(count_)) send(rank, bytes_of(StoreOp::set) + last + blob("1"));
        send(rank, wait_for(last));
        return true;
      case Stage::barrier:
        if (arrived_ < count_) throw std::runtime_error("a client passed the barrier before all had reached it");
        ++finished_;
        return is_whole(answer, released);
      case Stage::finished:
        break;
    }
    throw std::runtime_error("the server answered a request that nobody made");
  }

  static bool is_whole(const std::string& answer, const std::string& expected) {
    if (!expected.starts_with(answer)) throw std::runtime_error("the server gave a wrong answer");
    return answer.size() == expected.size();
  }

  int port_;
  int count_;
  process::Descriptor epoll_{epoll_create1(EPOLL_CLOEXEC), "epoll_create1"};
  std::vector<Client> clients_;
  int answered_ = 0;
  int arrived_ = 0;
  int finished_ = 0;
};

}  // namespace

void play_store_clients(int port, int count) {
  Ranks ranks(port, count);
  const auto began = Clock::now();
  ranks.run();
  report("store", began);
  std::cin.ignore(std::numeric_limits<std::streamsize>::max());
}

}  // namespace idistrun::load
