#include "rendezvous/registry/registry.hpp"

#include <fmt/format.h>
#include <pthread.h>

#include <boost/asio/post.hpp>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <thread>
#include <utility>

namespace idistrun::registry {
namespace {

struct PendingExchange {
  std::uint64_t number = 0;
  std::optional<RegistryEntry> proposal;
  Clock::time_point deadline;
};

ExchangeResult run_exchange(const BlockingExchange& exchange, const PendingExchange& pending) {
  if (pending.proposal && pending.proposal->text.size() > entry_limit) {
    return {.error = fmt::format("the job's entry is above the limit of {} MiB", entry_limit >> 20),
            .is_hopeless = true};
  }
  try {
    return exchange(pending.proposal, pending.deadline);
  } catch (const RegistryError& failure) {
    return {.error = failure.what(), .is_hopeless = failure.is_hopeless};
  } catch (const std::exception& error) {
    return {.error = error.what()};
  }
}

}  // namespace

// What the event loop and the thread share.
struct Registry::Mailbox : std::enable_shared_from_this<Mailbox> {
  void serve(const boost::asio::any_io_executor& executor, const BlockingExchange& exchange) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [&] { return waiting || !owner; });
      if (!owner) return;
      const PendingExchange pending = *std::exchange(waiting, std::nullopt);
      lock.unlock();
      ExchangeResult result = run_exchange(exchange, pending);
      lock.lock();
      if (!owner) return;
      boost::asio::post(executor, [self = shared_from_this(), number = pending.number, result = std::move(result)] {
        if (self->owner) self->owner->conclude(number, result);
      });
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::optional<PendingExchange> waiting;
  Registry* owner =
      nullptr;  // null once it is gone. Only the event loop writes it, and so may read it without the lock
};

Registry::Registry(const boost::asio::any_io_executor& executor, BlockingExchange exchange, const std::string& name,
                   std::chrono::milliseconds timeout)
    : timer_(executor),
      timed_out_{.error =
                     fmt::format("{} gave no answer in {:g} s", name, std::chrono::duration<double>(timeout).count())},
      timeout_(timeout),
      mailbox_(std::make_shared<Mailbox>()) {
  mailbox_->owner = this;
  std::thread(&Mailbox::serve, mailbox_, executor, std::move(exchange)).detach();
}

Registry::~Registry() {
  const std::scoped_lock lock(mailbox_->mutex);
  mailbox_->owner = nullptr;
  mailbox_->changed.notify_one();
}

void Registry::exchange(std::optional<RegistryEntry> proposal, std::function<void(const ExchangeResult&)> done) {
  done_ = std::move(done);
  timer_.expires_after(timeout_);
  timer_.async_wait([this, mailbox = mailbox_, number = ++number_](boost::system::error_code cancelled) {
    if (mailbox->owner && !cancelled) conclude(number, timed_out_);
  });
  const std::scoped_lock lock(mailbox_->mutex);
  // A little early, since the function's own error says more than ours.
  mailbox_->waiting = PendingExchange{number_, std::move(proposal), timer_.expiry() - timeout_ / 10};
  mailbox_->changed.notify_one();
}

void Registry::conclude(std::uint64_t number, const ExchangeResult& result) {
  if (number != number_ || !done_) return;
  timer_.cancel();
  {
    const std::scoped_lock lock(mailbox_->mutex);
    mailbox_->waiting.reset();
  }
  std::exchange(done_, nullptr)(result);
}

}  // namespace idistrun::registry
