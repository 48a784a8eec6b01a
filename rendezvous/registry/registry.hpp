// One entry, kept outside the job, that all its nodes can read and replace atomically. They elect their coordinator
// through it.
#pragma once

#include <boost/asio/steady_timer.hpp>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>

namespace idistrun::registry {

using Clock = std::chrono::steady_clock;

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

struct RegistryError : std::runtime_error {
  explicit RegistryError(const std::string& text, bool hopeless = false)
      : std::runtime_error(text), is_hopeless(hopeless) {}

  bool is_hopeless;
};

// Throws RegistryError. It should give up at the deadline, and may outlive the Registry, so it owns all that it uses.
using BlockingExchange =
    std::function<ExchangeResult(const std::optional<RegistryEntry>& proposal, Clock::time_point deadline)>;

// Runs the exchanges on a thread that nobody waits for, not even at the exit.
class Registry {
 public:
  // `name` is the subject of the error for an exchange that overstays.
  Registry(const boost::asio::any_io_executor& executor, BlockingExchange exchange, const std::string& name,
           std::chrono::milliseconds timeout);
  Registry(const Registry&) = delete;
  ~Registry();

  // Reads the entry. With a `proposal`, first replaces it if it still has the proposal's version.
  // One at a time. `done` is called from the event loop, within `timeout` even if the server or file system hangs.
  void exchange(std::optional<RegistryEntry> proposal, std::function<void(const ExchangeResult&)> done);

 private:
  struct Mailbox;

  void conclude(std::uint64_t number, const ExchangeResult& result);

  boost::asio::steady_timer timer_;
  ExchangeResult timed_out_;
  std::chrono::milliseconds timeout_;
  std::shared_ptr<Mailbox> mailbox_;
  std::uint64_t number_ = 0;
  std::function<void(const ExchangeResult&)> done_;
};

struct RegistryTiming {
  std::chrono::milliseconds lifetime;  // an entry vanishes once it has not been written for at least this long
  std::chrono::milliseconds timeout;
};

}  // namespace idistrun::registry
