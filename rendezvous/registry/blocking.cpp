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
  std::optional<Entry> proposal;
  Clock::time_point deadline;
};

struct Desk {
  std::mutex mutex;
  std::condition_variable changed;
  std::optional<PendingExchange> waiting;
  std::function<void(std::uint64_t number, Outcome outcome)> deliver;  // empty once the Registry is gone
};

Outcome run_exchange(const BlockingExchange& exchange, const PendingExchange& pending) {
  if (pending.proposal && pending.proposal->text.size() > entry_limit) {
    return {.error = fmt::format("the job's entry is above the limit of {} MiB", entry_limit >> 20),
            .is_hopeless = true};
  }
  try {
    return exchange(pending.proposal, pending.deadline);
  } catch (const Failure& failure) {
    return {.error = failure.what(), .is_hopeless = failure.is_hopeless};
  } catch (const std::exception& error) {
    return {.error = error.what()};
  }
}

void run_exchanges(Desk& desk, const BlockingExchange& exchange) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  std::unique_lock lock(desk.mutex);
  while (true) {
    desk.changed.wait(lock, [&] { return desk.waiting || !desk.deliver; });
    if (!desk.deliver) return;
    const PendingExchange pending = *std::exchange(desk.waiting, std::nullopt);
    lock.unlock();
    Outcome outcome = run_exchange(exchange, pending);
    lock.lock();
    if (desk.deliver) desk.deliver(pending.number, std::move(outcome));
  }
}

class ThreadedRegistry final : public Registry {
 public:
  ThreadedRegistry(const boost::asio::any_io_executor& executor, BlockingExchange exchange, std::string name,
                   std::chrono::milliseconds timeout)
      : timer_(executor), name_(std::move(name)), timeout_(timeout) {
    desk_->deliver = [executor, weak = std::weak_ptr(self_)](std::uint64_t number, Outcome outcome) {
      boost::asio::post(executor, [weak, number, outcome = std::move(outcome)] {
        if (const auto self = weak.lock()) (*self)->conclude(number, outcome);
      });
    };
    std::thread([desk = desk_, exchange = std::move(exchange)] { run_exchanges(*desk, exchange); }).detach();
  }

  ~ThreadedRegistry() override {
    const std::scoped_lock lock(desk_->mutex);
    desk_->deliver = nullptr;
    desk_->changed.notify_one();
  }

  void exchange(std::optional<Entry> proposal, std::function<void(const Outcome&)> done) override {
    done_ = std::move(done);
    timer_.expires_after(timeout_);
    timer_.async_wait([weak = std::weak_ptr(self_), number = ++number_](boost::system::error_code cancelled) {
      if (const auto self = weak.lock(); self && !cancelled) (*self)->give_up(number);
    });
    const std::scoped_lock lock(desk_->mutex);
    // A little early, since the function's own error says more than ours.
    desk_->waiting = PendingExchange{number_, std::move(proposal), timer_.expiry() - timeout_ / 10};
    desk_->changed.notify_one();
  }

 private:
  void give_up(std::uint64_t number) {
    conclude(number, {.error = fmt::format("{} gave no answer in {:g} s", name_,
                                           std::chrono::duration<double>(timeout_).count())});
  }

  void conclude(std::uint64_t number, const Outcome& outcome) {
    if (number != number_ || !done_) return;
    timer_.cancel();
    {
      const std::scoped_lock lock(desk_->mutex);
      desk_->waiting.reset();
    }
    std::exchange(done_, nullptr)(outcome);
  }

  boost::asio::steady_timer timer_;
  std::string name_;
  std::chrono::milliseconds timeout_;
  std::shared_ptr<Desk> desk_ = std::make_shared<Desk>();
  std::shared_ptr<ThreadedRegistry*> self_ = std::make_shared<ThreadedRegistry*>(this);  // for late handlers to test
  std::uint64_t number_ = 0;
  std::function<void(const Outcome&)> done_;
};

}  // namespace

std::unique_ptr<Registry> run_on_thread(const boost::asio::any_io_executor& executor, BlockingExchange exchange,
                                        std::string name, std::chrono::milliseconds timeout) {
  return std::make_unique<ThreadedRegistry>(executor, std::move(exchange), std::move(name), timeout);
}

}  // namespace idistrun::registry
