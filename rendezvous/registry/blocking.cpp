#include "rendezvous/registry/blocking.hpp"

#include <fmt/format.h>
#include <pthread.h>

#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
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

// What the event loop and the thread share.
struct Mailbox {
  std::mutex mutex;
  std::condition_variable changed;
  std::optional<PendingExchange> waiting;
  std::function<void(std::uint64_t number, ExchangeResult result)> deliver;  // empty once the Registry is gone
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

void run_exchanges(Mailbox& mailbox, const BlockingExchange& exchange) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  std::unique_lock lock(mailbox.mutex);
  while (true) {
    mailbox.changed.wait(lock, [&] { return mailbox.waiting || !mailbox.deliver; });
    if (!mailbox.deliver) return;
    const PendingExchange pending = *std::exchange(mailbox.waiting, std::nullopt);
    lock.unlock();
    ExchangeResult result = run_exchange(exchange, pending);
    lock.lock();
    if (mailbox.deliver) mailbox.deliver(pending.number, std::move(result));
  }
}

class ThreadedRegistry final : public Registry {
 public:
  ThreadedRegistry(const boost::asio::any_io_executor& executor, BlockingExchange exchange, const std::string& name,
                   std::chrono::milliseconds timeout)
      : timer_(executor),
        timed_out_{
            .error = fmt::format("{} gave no answer in {:g} s", name, std::chrono::duration<double>(timeout).count())},
        timeout_(timeout) {
    mailbox_->deliver = [executor, weak = std::weak_ptr(self_)](std::uint64_t number, ExchangeResult result) {
      boost::asio::post(executor, [weak, number, result = std::move(result)] {
        if (const auto self = weak.lock()) (*self)->conclude(number, result);
      });
    };
    std::thread([mailbox = mailbox_, exchange = std::move(exchange)] { run_exchanges(*mailbox, exchange); }).detach();
  }

  ~ThreadedRegistry() override {
    const std::scoped_lock lock(mailbox_->mutex);
    mailbox_->deliver = nullptr;
    mailbox_->changed.notify_one();
  }

  void exchange(std::optional<RegistryEntry> proposal, std::function<void(const ExchangeResult&)> done) override {
    done_ = std::move(done);
    timer_.expires_after(timeout_);
    timer_.async_wait([weak = std::weak_ptr(self_), number = ++number_](boost::system::error_code cancelled) {
      if (const auto self = weak.lock(); self && !cancelled) (*self)->conclude(number, (*self)->timed_out_);
    });
    const std::scoped_lock lock(mailbox_->mutex);
    // A little early, since the function's own error says more than ours.
    mailbox_->waiting = PendingExchange{number_, std::move(proposal), timer_.expiry() - timeout_ / 10};
    mailbox_->changed.notify_one();
  }

 private:
  void conclude(std::uint64_t number, const ExchangeResult& result) {
    if (number != number_ || !done_) return;
    timer_.cancel();
    {
      const std::scoped_lock lock(mailbox_->mutex);
      mailbox_->waiting.reset();
    }
    std::exchange(done_, nullptr)(result);
  }

  boost::asio::steady_timer timer_;
  ExchangeResult timed_out_;
  std::chrono::milliseconds timeout_;
  std::shared_ptr<Mailbox> mailbox_ = std::make_shared<Mailbox>();
  std::shared_ptr<ThreadedRegistry*> self_ = std::make_shared<ThreadedRegistry*>(this);  // for late handlers to test
  std::uint64_t number_ = 0;
  std::function<void(const ExchangeResult&)> done_;
};

}  // namespace

std::unique_ptr<Registry> run_on_thread(const boost::asio::any_io_executor& executor, BlockingExchange exchange,
                                        const std::string& name, std::chrono::milliseconds timeout) {
  return std::make_unique<ThreadedRegistry>(executor, std::move(exchange), name, timeout);
}

}  // namespace idistrun::registry
