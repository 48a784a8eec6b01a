#include "rendezvous/services/tcpstore/key_store.hpp"

#include <algorithm>
#include <charconv>
#include <limits>

namespace idistrun::services {
namespace {

std::string size_of(std::size_t size) { return bytes_of<std::uint64_t>(size); }
std::string flag(bool set) { return bytes_of<std::uint8_t>(set ? 1 : 0); }

void append_blob(std::string& reply, const std::string& bytes) {
  if (reply.size() + bytes.size() > message_limit) throw BadRequest("a request whose reply is above 256 MiB");
  reply += size_of(bytes.size());
  reply += bytes;
}

}  // namespace

void KeyStore::apply(ClientId client, StoreRequest request, std::vector<StoreReply>& replies) {
  replies_ = &replies;
  if (std::string bytes = answer(client, request); !bytes.empty()) replies.push_back({client, std::move(bytes)});
}

std::string KeyStore::answer(ClientId client, StoreRequest& request) {
  const auto& keys = request.keys;
  auto& values = request.values;
  switch (request.op) {
    case StoreOp::validate:
      break;
    case StoreOp::set:
    case StoreOp::multi_set:
      for (std::size_t i = 0; i < keys.size(); ++i) put(keys[i], std::move(values[i]));
      break;
    case StoreOp::compare_set:
      return blob(compare_set(keys[0], values[0], std::move(values[1])));
    case StoreOp::get:
    case StoreOp::multi_get:
      return multi_get(keys);
    case StoreOp::add:
      return bytes_of(add(keys[0], request.number));
    case StoreOp::check:
      return flag(!std::ranges::all_of(keys, [this](const auto& key) { return has(key); }));
    case StoreOp::wait:
      wait(client, keys);
      break;
    case StoreOp::count_keys:
      return size_of(values_.size());
    case StoreOp::delete_key:
      return size_of(erase(keys[0]) ? 1 : 0);
    case StoreOp::append:
      if (values_.contains(keys[0])) {
        charge(values[0].size(), 0);
        values_[keys[0]] += values[0];
      } else {
        put(keys[0], std::move(values[0]));
      }
      break;
    case StoreOp::cancel_wait:
      forget(client);
      return flag(true);
    case StoreOp::ping:
      return bytes_of(static_cast<std::uint32_t>(request.number));
    case StoreOp::queue_push:
      push(keys[0], std::move(values[0]));
      break;
    case StoreOp::queue_pop:
      return pop(keys[0]);
    case StoreOp::queue_length:
      return size_of(queues_.contains(keys[0]) ? queues_[keys[0]].size() : 0);
    case StoreOp::list_keys:
      return list_keys();
    case StoreOp::barrier:
      enter_barrier(client, keys[0], request.number);
      break;
  }
  return {};
}

std::string KeyStore::compare_set(const std::string& key, const std::string& expected, std::string desired) {
  if (value_or_empty(key) == expected) put(key, std::move(desired));
  return values_.contains(key) ? values_[key] : expected;
}

std::string KeyStore::multi_get(const std::vector<std::string>& keys) const {
  std::string reply;
  for (const auto& key : keys) append_blob(reply, value_or_empty(key));
  return reply;
}

std::string KeyStore::list_keys() const {
  std::string reply = size_of(values_.size());
  for (const auto& [key, _] : values_) append_blob(reply, key);
  return reply;
}

void KeyStore::push(const std::string& key, std::string value) {
  charge(key.size() + value.size() + entry_overhead, 0);
  queues_[key].push_back(std::move(value));
  wake(key, 1);
}

std::string KeyStore::pop(const std::string& key) {
  const auto found = queues_.find(key);
  if (found == queues_.end()) return size_of(0);
  auto& queue = found->second;
  std::string reply = size_of(queue.size()) + blob(queue.front());
  charge(0, key.size() + queue.front().size() + entry_overhead);
  queue.pop_front();
  if (queue.empty()) queues_.erase(found);
  return reply;
}

std::int64_t KeyStore::add(const std::string& key, std::int64_t amount) {
  std::int64_t sum = 0;
  if (const auto found = values_.find(key); found != values_.end()) {
    const std::string& text = found->second;
    if (std::from_chars(text.data(), text.data() + text.size(), sum).ec != std::errc()) {
      throw BadRequest("an addition to a value that is not a number");
    }
  }
  sum = static_cast<std::int64_t>(static_cast<std::uint64_t>(sum) + static_cast<std::uint64_t>(amount));
  put(key, std::to_string(sum));
  return sum;
}

void KeyStore::put(const std::string& key, std::string value) {
  if (const auto found = values_.find(key); found != values_.end()) {
    charge(value.size(), found->second.size());
    found->second = std::move(value);
  } else {
    charge(key.size() + value.size() + entry_overhead, 0);
    values_.emplace(key, std::move(value));
  }
  wake(key, std::numeric_limits<std::size_t>::max());
}

bool KeyStore::erase(const std::string& key) {
  const auto entry = values_.extract(key);
  if (entry) charge(0, key.size() + entry.mapped().size() + entry_overhead);
  return !entry.empty();
}

void KeyStore::wait(ClientId client, const std::vector<std::string>& keys) {
  forget(client);
  PendingWait& wait = waits_[client];
  wait.ticket = ++tickets_;
  for (const auto& key : keys) {
    if (!has(key) && wait.missing.insert(key).second) key_waiters_[key].emplace(wait.ticket, client);
  }
  if (wait.missing.empty()) release(client);
}

void KeyStore::enter_barrier(ClientId client, const std::string& key, std::int64_t size) {
  forget(client);
  const std::int64_t arrived = add(key, 1);
  waits_[client] = {.barrier = key, .barrier_size = size};
  barrier_waiters_[key].emplace(size, client);
  while (barrier_waiters_.contains(key)) {
    const auto [wanted, waiter] = *barrier_waiters_[key].begin();
    if (wanted > arrived) break;
    release(waiter);
  }
}

void KeyStore::wake(const std::string& key, std::size_t at_most) {
  for (; at_most > 0; --at_most) {
    const auto waiters = key_waiters_.find(key);
    if (waiters == key_waiters_.end()) return;
    const ClientId client = waiters->second.extract(waiters->second.begin()).mapped();
    if (waiters->second.empty()) key_waiters_.erase(waiters);
    auto& missing = waits_.at(client).missing;
    missing.erase(key);
    if (missing.empty()) release(client);
  }
}

void KeyStore::release(ClientId client) {
  forget(client);
  replies_->push_back({client, flag(false)});
}

void KeyStore::forget(ClientId client) {
  const auto entry = waits_.extract(client);
  if (!entry) return;
  const PendingWait& wait = entry.mapped();
  const auto remove = [](auto& waiters_by_key, const std::string& key, const auto& waiter) {
    const auto waiters = waiters_by_key.find(key);
    if (waiters == waiters_by_key.end()) return;
    waiters->second.erase(waiter);
    if (waiters->second.empty()) waiters_by_key.erase(waiters);
  };
  for (const auto& key : wait.missing) remove(key_waiters_, key, wait.ticket);
  remove(barrier_waiters_, wait.barrier, std::pair(wait.barrier_size, client));
}

void KeyStore::charge(std::size_t added, std::size_t freed) {
  if (used_ - freed + added > capacity_) throw BadRequest("more than the store's limit of 2 GiB in all");
  used_ = used_ - freed + added;
}

const std::string& KeyStore::value_or_empty(const std::string& key) const {
  static const std::string empty;
  const auto found = values_.find(key);
  return found == values_.end() ? empty : found->second;
}

}  // namespace idistrun::services
