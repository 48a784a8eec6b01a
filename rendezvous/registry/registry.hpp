// One entry, kept outside the job, that all its nodes can read and replace atomically. They elect their coordinator
// through it.
#pragma once

#include <boost/asio/any_io_executor.hpp>
#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace idistrun::registry {

inline constexpr std::size_t entry_limit = std::size_t{2} << 20;

struct RegistryEntry {
  std::int64_t version = 0;  // 0 if there is no entry. Each write gives it a value that it never had
  std::string text;
};

struct ExchangeResult {
  RegistryEntry entry;  // as it is now
  bool replaced = false;
  std::string own_address;   // from which this node reached the registry, if that is a server on another machine
  std::string error;         // if set, the rest says nothing, and the write may or may not have happened
  bool is_hopeless = false;  // trying again would not help
};

class Registry {
 public:
  virtual ~Registry() = default;

  // Reads the entry. With a `proposal`, first replaces it if it still has the proposal's version.
  // One at a time. `done` is called from the event loop, within `timeout` even if the server or file system hangs.
  virtual void exchange(std::optional<RegistryEntry> proposal, std::function<void(const ExchangeResult&)> done) = 0;
};

struct RegistryTiming {
  std::chrono::milliseconds lifetime;  // an entry vanishes once it has not been written for at least this long
  std::chrono::milliseconds timeout;
};

}  // namespace idistrun::registry
