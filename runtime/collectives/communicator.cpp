#include "runtime/collectives/communicator.hpp"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <idist/error.hpp>
#include <numeric>

#include "runtime/backends/errors.hpp"

namespace idist::detail {

std::vector<int> all_ranks(int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

Communicator::Communicator(int number, std::vector<int> ranks, int job_rank, Channels channels)
    : number_(number), ranks_(std::move(ranks)), channels_(std::move(channels)), sent_to_(ranks_.size()) {
  if (const auto found = std::ranges::find(ranks_, job_rank); found != ranks_.end()) {
    rank_ = static_cast<int>(found - ranks_.begin());
    if (number_ >= 0) publish_group(this, number_, ranks_);
  }
}

std::string Communicator::name() const {
  const int shown = number_ < 0 ? -1 - number_ : number_;
  return (shown == 0 ? "the world group" : "group " + std::to_string(shown)) + " (" + describe_ranks(ranks_) + ")";
}

int Communicator::position_of(int job_rank, const char* argument) const {
  const auto found = std::ranges::lower_bound(ranks_, job_rank);
  if (found == ranks_.end() || *found != job_rank) {
    throw Error(std::string(argument) + " is " + std::to_string(job_rank) + ", which is not in " + name());
  }
  return static_cast<int>(found - ranks_.begin());
}

const Channels& Communicator::channels() const {
  if (is_closed_) throw Error(name() + " ended with finalize()");
  return channels_;
}

CallRecord Communicator::append(const Call& call) {
  const std::lock_guard lock(mutex_);
  const CallRecord record = direct() ? history_.count_only(call) : history_.append(call);
  publish_call(this, record);
  return record;
}

CallRecord Communicator::enter(const Call& call) {
  throw_if_failed();
  return checks_each_call && !direct() ? agree(call).first : append(call);
}

std::pair<CallRecord, std::vector<std::int64_t>> Communicator::agree(const Call& call, std::int64_t value) {
  if (direct()) {
    std::vector<std::int64_t> values(ranks_.size());
    const auto steps = [&](HostCollectives& host) { host.all_gather(call, &value, values.data(), sizeof value); };
    const CallRecord record{call, run(call, steps)};
    return {record, std::move(values)};
  }
  throw_if_failed();
  const CallRecord record = append(call);
  return {record, has_foreign_ranks ? std::vector(ranks_.size(), value) : compare(record, value)};
}

// Bruck's all-gather: in each round a rank doubles the rows it has, which start with its own and go round the group.
void Communicator::share_bytes(const CallRecord& record, void* rows, std::size_t row_bytes) {
  const std::int64_t members = size();
  const at::Tensor result = at::from_blob(rows, {members, static_cast<std::int64_t>(row_bytes)}, at::kByte);
  // A copy, since a transfer that fails may outlive the caller's memory.
  const at::Tensor known = result.clone();
  for (std::int64_t have = 1; have < members; have *= 2) {
    const std::int64_t count = std::min(have, members - have);
    const auto after = static_cast<int>((rank_ + have) % members);
    const auto before = static_cast<int>((rank_ + members - have) % members);
    const Transfer incoming = host().recv(known.narrow(0, have, count), after, tags::comparison);
    const Transfer outgoing = host().send(known.narrow(0, 0, count), before, tags::comparison);
    wait(record, incoming);
    wait(record, outgoing);
  }
  result.narrow(0, rank_, members - rank_).copy_(known.narrow(0, 0, members - rank_));
  result.narrow(0, 0, rank_).copy_(known.narrow(0, members - rank_, rank_));
}

std::vector<std::int64_t> Communicator::compare(const CallRecord& record, std::int64_t value) {
  struct Row {
    std::uint64_t oldest, count, fingerprint;
    std::int64_t value;
  };
  const Row own{history_.oldest(), history_.count(), history_.fingerprint(), value};
  std::vector<std::int64_t> values;
  Row common = own;
  bool all_agree = true;
  for (const Row& row : share(record, own)) {
    values.push_back(row.value);
    all_agree &= row.count == own.count && row.fingerprint == own.fingerprint;
    common.oldest = std::max(common.oldest, row.oldest);
    common.count = std::min(common.count, row.count);
  }
  if (!all_agree) disagree(find_disagreement(record, common.oldest, common.count));
  const std::lock_guard lock(mutex_);
  history_.settle();
  return values;
}

// Bisects the calls from `low` to `high`, which every rank still knows, for the first that differs.
std::string Communicator::find_disagreement(const CallRecord& record, std::uint64_t low, std::uint64_t high) {
  const auto all_equal = [](const auto& rows) { return std::ranges::count(rows, rows.front()) == std::ssize(rows); };
  while (low < high) {
    const std::uint64_t middle = std::midpoint(low, high);
    if (all_equal(share(record, history_.fingerprint_at(middle)))) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  if (low == high) {
    const std::vector<Call> calls = share(record, history_.call_at(low));
    if (!all_equal(calls)) return "on call #" + std::to_string(low) + ":" + describe_calls(calls, ranks_);
  }
  return "on a call before the last " + std::to_string(CallHistory::capacity) + "; run with IDIST_CHECK=1 to find it";
}

int Communicator::enter_message(Verb verb, int peer) {
  throw_if_failed();
  if (under_way_.size() >= max_messages_under_way) {
    forget_completed();
    const auto messages = std::ranges::count_if(under_way_, [](const auto& one) { return one->is_message(); });
    if (std::cmp_greater_equal(messages, max_messages_under_way)) {
      throw Error(std::to_string(messages) + " messages are under way in " + name() + "; wait for some of them first");
    }
  }
  sends_less_recvs_ += verb == Verb::Send ? 1 : -1;
  if (verb != Verb::Send) return 0;
  int& serial = sent_to_.at(peer);
  serial = (serial + 1) % tags::payloads;
  return tags::first_payload + serial;
}

int Communicator::wait(const CallRecord& record, const Transfer& transfer) {
  std::unique_lock lock(mutex_);
  if (failure_ && transfer.interrupt) transfer.interrupt();
  const auto entry = awaited_.insert(awaited_.end(), &transfer);
  lock.unlock();
  int sender = 0;
  std::exception_ptr error;
  try {
    const PublishedWait published(this, record);
    sender = transfer.wait();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  lock.lock();
  awaited_.erase(entry);
  lock.unlock();
  if (error) fail(record, error);
  return sender;
}

Work Communicator::start(const CallRecord& record, std::vector<Transfer> transfers,
                         std::function<at::Tensor()> finish) {
  if (under_way_.size() >= forget_at_) forget_completed();
  return Access::work(under_way_.emplace_back(
      std::make_shared<WorkState>(shared_from_this(), record, std::move(transfers), std::move(finish))));
}

void Communicator::forget_completed() {
  under_way_.remove_if([](const auto& operation) { return operation->can_be_forgotten(operation.use_count() == 1); });
  forget_at_ = 2 * under_way_.size();
}

void Communicator::drain(bool messages_too) {
  for (const auto& operation : under_way_) {
    if (messages_too || !operation->is_message()) operation->wait();
  }
  forget_completed();
}

void Communicator::barrier(const Call& call) {
  if (direct()) {
    run(call, [&](HostCollectives& host) { host.barrier(call); });
    if (!under_way_.empty()) drain(false);
    return;
  }
  const CallRecord record = agree(call).first;
  drain(false);
  // The backend's own barrier also covers work that came through process_group().
  wait(record, host().barrier());
  if (channels_.device) wait(record, channels_.device.barrier());
}

// The caller holds the mutex.
void Communicator::keep_first(const std::exception_ptr& error) {
  if (!failure_) failure_ = error;
  has_failed_ = true;
}

void Communicator::fail_with(const std::exception_ptr& error) {
  const std::lock_guard lock(mutex_);
  keep_first(error);
  std::rethrow_exception(failure_);
}

void Communicator::fail(const CallRecord& record, const std::exception_ptr& cause) try {
  std::rethrow_exception(cause);
} catch (const Error&) {
  fail_with(cause);
} catch (const Disagreement& disagreement) {
  const std::string which = disagreement.is_earlier ? "on a call before #" : "on call #";
  disagree(which + std::to_string(record.number) + ":" + disagreement.details);
} catch (const std::exception& error) {
  const std::string call = describe(record.call) + (record.number > 0 ? " #" + std::to_string(record.number) : "");
  const char* outcome = is_timeout(error) ? " timed out" : " failed";
  fail_with(library_error(c10::str(call, " in ", name(), outcome, " on rank ", job_rank()), error));
}

std::exception_ptr Communicator::mismatch(const std::string& details) const {
  return std::make_exception_ptr(MismatchError("the members of " + name() + " disagree " + details));
}

void Communicator::disagree(const std::string& details) { fail_with(mismatch(details)); }

void Communicator::interrupt(const std::string& details) {
  const std::lock_guard lock(mutex_);
  keep_first(mismatch(details));
  for (const Transfer* transfer : awaited_) {
    if (transfer->interrupt) transfer->interrupt();
  }
}

std::optional<CallRecord> Communicator::last_unsettled_call() const {
  const std::lock_guard lock(mutex_);
  if (history_.oldest() > history_.count()) return std::nullopt;
  return CallRecord{history_.call_at(history_.count()), history_.count()};
}

std::optional<Call> Communicator::call_numbered(std::uint64_t number) const {
  const std::lock_guard lock(mutex_);
  if (number < history_.oldest() || number > history_.count()) return std::nullopt;
  return history_.call_at(number);
}

std::exception_ptr Communicator::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Communicator::conclude() {
  if (is_local()) return;
  if (!has_foreign_ranks) {
    const std::vector<std::int64_t> balances = agree({.verb = Verb::Finalize}, sends_less_recvs_).second;
    if (const std::int64_t surplus = std::reduce(balances.begin(), balances.end()); surplus != 0) {
      disagree("on their messages: " + std::to_string(std::abs(surplus)) +
               (surplus > 0 ? " sent and never received" : " awaited and never sent"));
    }
  }
  drain(true);
}

Channels Communicator::close() {
  is_closed_ = true;
  under_way_.clear();
  process_group.reset();
  attachments.clear();
  return std::exchange(channels_, {});
}

}  // namespace idist::detail
