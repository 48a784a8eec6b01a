// Work, and the state that its copies share.
#include <algorithm>
#include <idist/work.hpp>

#include "runtime/collectives/communicator.hpp"

namespace idist {
namespace detail {

void WorkState::complete() {
  try {
    for (const Transfer& transfer : transfers_) {
      const int sender = owner_->wait(record_, transfer);
      if (record_.call.verb == Verb::Recv) source_ = owner_->ranks().at(sender);
    }
    result_ = finish_();
  } catch (...) {
    error_ = std::current_exception();
  }
  transfers_.clear();
  finish_ = nullptr;
  owner_.reset();
}

at::Tensor WorkState::wait() {
  const std::lock_guard lock(mutex_);
  if (owner_) complete();
  if (error_) std::rethrow_exception(error_);
  return result_;
}

bool WorkState::is_completed() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return false;
  if (owner_ && std::ranges::all_of(transfers_, [](const Transfer& one) { return one.is_completed(); })) complete();
  return !owner_;
}

bool WorkState::can_be_forgotten(bool is_dropped) {
  if (is_dropped) return is_completed();
  const std::unique_lock lock(mutex_, std::try_to_lock);
  return lock && !owner_;
}

int WorkState::source() {
  wait();
  return source_;
}

}  // namespace detail

at::Tensor Work::wait() const { return state_ ? state_->wait() : at::Tensor(); }

bool Work::is_completed() const { return !state_ || state_->is_completed(); }

int Work::source() const { return state_ ? state_->source() : -1; }

}  // namespace idist
