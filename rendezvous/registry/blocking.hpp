// Makes a Registry of a function that blocks. It runs on a thread that nobody waits for, not even at the exit.
#pragma once

#include <memory>
#include <stdexcept>

#include "rendezvous/registry/registry.hpp"

namespace idistrun::registry {

using Clock = std::chrono::steady_clock;

struct RegistryError : std::runtime_error {
  explicit RegistryError(const std::string& text, bool hopeless = false)
      : std::runtime_error(text), is_hopeless(hopeless) {}

  bool is_hopeless;
};

// Throws RegistryError. It should give up at the deadline, and may outlive the Registry, so it owns all that it uses.
using BlockingExchange =
    std::function<ExchangeResult(const std::optional<RegistryEntry>& proposal, Clock::time_point deadline)>;

// `name` is the subject of the error for an exchange that overstays.
std::unique_ptr<Registry> run_on_thread(const boost::asio::any_io_executor& executor, BlockingExchange exchange,
                                        const std::string& name, std::chrono::milliseconds timeout);

}  // namespace idistrun::registry
