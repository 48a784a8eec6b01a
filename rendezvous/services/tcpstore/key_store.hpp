// The workers' key-value store without its sockets: a request goes in, and replies to any client come out.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "rendezvous/services/tcpstore/request.hpp"

namespace idistrun::services {

inline constexpr std::size_t store_limit = std::size_t{2} << 30;

using ClientId = std::uint64_t;

struct StoreReply {
  ClientId client;
  std::string bytes;
};

class KeyStore {
 public:
  explicit KeyStore(std::size_t capacity = store_limit) : capacity_(capacity) {}

  // Appends to `replies`, also when it throws BadRequest.
  void apply(ClientId client, StoreRequest request, std::vector<StoreReply>& replies);

  // Drops the client's wait, if it has one.
  void forget(ClientId client);

 private:
  // A client has at most one wait: for keys, or at a barrier.
  struct PendingWait {
    std::uint64_t ticket = 0;  // the order of arrival, so that a queue serves its longest waiter first
    std::set<std::string> missing;
    std::string barrier;
    std::int64_t barrier_size = 0;
  };

  std::string answer(ClientId client, StoreRequest& request);
  std::string compare_set(const std::string& key, const std::string& expected, std::string desired);
  std::string multi_get(const std::vector<std::string>& keys) const;
  std::string list_keys() const;
  std::string pop(const std::string& key);
  void push(const std::string& key, std::string value);
  std::int64_t add(const std::string& key, std::int64_t amount);
  void put(const std::string& key, std::string value);
  bool erase(const std::string& key);
  void wait(ClientId client, const std::vector<std::string>& keys);
  void enter_barrier(ClientId client, const std::string& key, std::int64_t size);
  void wake(const std::string& key, std::size_t at_most);
  void release(ClientId client);
  void charge(std::size_t added, std::size_t freed);
  bool has(const std::string& key) const { return values_.contains(key) || queues_.contains(key); }
  const std::string& value_or_empty(const std::string& key) const;

  std::size_t capacity_;
  std::size_t used_ = 0;
  std::unordered_map<std::string, std::string> values_;
  std::unordered_map<std::string, std::deque<std::string>> queues_;  // none is empty

  std::uint64_t tickets_ = 0;
  std::unordered_map<ClientId, PendingWait> waits_;
  std::unordered_map<std::string, std::map<std::uint64_t, ClientId>> key_waiters_;
  std::unordered_map<std::string, std::set<std::pair<std::int64_t, ClientId>>> barrier_waiters_;
  std::vector<StoreReply>* replies_ = nullptr;  // during apply()
};

}  // namespace idistrun::services
