#include <algorithm>
#include <idist/error.hpp>
#include <idist/work.hpp>

#include "runtime/collectives/communicator.hpp"

namespace idist {
namespace detail {

Operation::Operation(std::shared_ptr<Communicator> owner, CallRecord stamp, std::vector<Transfer> transfers,
                     std::function<at::Tensor()> finish)
    : owner_(std::move(owner)), stamp_(stamp), transfers_(std::move(transfers)), finish_(std::move(finish)) {}

void Operation::complete() {
  try {
    for (const Transfer& transfer : transfers_) {
      const int sender = owner_->wait(stamp_, transfer);
      if (stamp_.call.verb == Verb::Recv) source_ = owner_->ranks().at(sender);
    }
    result_ = finish_();
  } catch (...) {
    error_ = std::current_exception();
  }
  transfers_.clear();
  finish_ = nullptr;
  owner_.reset();
}

at::Tensor Operation::wait() {
  const std::lock_guard lock(mutex_);
  if (owner_) complete();
  if (error_) std::rethrow_exception(error_);
  return result_;
}

bool Operation::is_completed() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return false;
  if (owner_ && std::ranges::all_of(transfers_, [](const Transfer& one) { return one.is_completed(); })) complete();
  return !owner_;
}

bool Operation::can_be_forgotten(bool is_dropped) {
  if (is_dropped) return is_completed();
  const std::unique_lock lock(mutex_, std::try_to_lock);
  return lock && !owner_;
}

int Operation::source() {
  wait();
  return source_;
}

Work Access::work(std::shared_ptr<Operation> operation) {
  Work work;
  work.operation_ = std::move(operation);
  return work;
}

}  // namespace detail

at::Tensor Work::wait() const { return operation_ ? operation_->wait() : at::Tensor(); }

bool Work::is_completed() const { return !operation_ || operation_->is_completed(); }

int Work::source() const { return operation_ ? operation_->source() : -1; }

}  // namespace idist
