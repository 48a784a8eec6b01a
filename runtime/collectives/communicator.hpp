// A group as one rank sees it: its members, its channels, the history of its calls and the operations under way.
// Every collective passes through enter(), agree() or run(), whether it comes from the API or from process_group().
#pragma once

#include <atomic>
#include <exception>
#include <idist/work.hpp>
#include <list>
#include <memory>
#include <mutex>
#include <utility>

#include "runtime/collectives/channel.hpp"
#include "runtime/collectives/extension.hpp"
#include "runtime/supervision/call_history.hpp"
#include "runtime/supervision/progress.hpp"

namespace idist::detail {

// The tags above max_tag that the library's own messages use.
namespace tags {
inline constexpr int comparison = 1 << 15;
inline constexpr int device_answer = comparison + 1;
inline constexpr int never_sent = comparison + 2;
static_assert(library_tag == never_sent + 1);
inline constexpr int first_payload = 1 << 16;
inline constexpr int payloads = 1 << 16;
}  // namespace tags

class Communicator;

// The state behind a Work.
class WorkState {
 public:
  // `finish` runs once, on a caller's thread, after all `transfers`, and makes the result.
  WorkState(std::shared_ptr<Communicator> owner, CallRecord record, std::vector<Transfer> transfers,
            std::function<at::Tensor()> finish)
      : owner_(std::move(owner)), record_(record), transfers_(std::move(transfers)), finish_(std::move(finish)) {}
  explicit WorkState(at::Tensor result) : result_(std::move(result)) {}

  at::Tensor wait();
  bool is_completed();
  int source();
  // One that the caller still holds is left for the caller to finish, on the device stream of its choice.
  bool can_be_forgotten(bool is_dropped);

  bool is_message() const { return record_.call.is_message(); }

 private:
  void complete();

  std::mutex mutex_;
  std::shared_ptr<Communicator> owner_;  // Null once complete.
  CallRecord record_;
  std::vector<Transfer> transfers_;
  std::function<at::Tensor()> finish_;
  at::Tensor result_;
  std::exception_ptr error_;
  int source_ = -1;
};

// 0 to size - 1.
std::vector<int> all_ranks(int size);

class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  static constexpr std::size_t max_messages_under_way = 4096;

  // `number` is 0 for the whole job, and -1 - N for the side group of N. With no channels, calls stay within this
  // process.
  Communicator(int number, std::vector<int> ranks, int job_rank, Channels channels = {});

  int number() const { return number_; }
  std::string name() const;
  const std::vector<int>& ranks() const { return ranks_; }
  int size() const { return static_cast<int>(ranks_.size()); }
  int rank() const { return rank_; }
  int job_rank() const { return ranks_.at(rank_); }
  bool is_member() const { return rank_ >= 0; }
  // Where a rank of the job is in ranks(). Throws Error, naming the argument, if it is not there.
  int position_of(int job_rank, const char* argument) const;

  // True in a serial context and for a process that is no member. Throws Error after finalize().
  bool is_local() const { return !host(); }
  const Channels& channels() const;
  // For connecting the group, before any other thread knows of it.
  Channels& channels() { return const_cast<Channels&>(std::as_const(*this).channels()); }
  const Channel& host() const { return channels().host; }
  const Channel& channel(bool on_device) const { return on_device ? channels().device : host(); }
  // A tensor on a device that has no channel goes through host memory.
  const Channel& channel_for(const at::Tensor& tensor) const {
    return channel(channels_.device && tensor.defined() && tensor.device().type() == channels_.device.memory.type());
  }
  // Null if the backend has none, and after finalize(). With one, the backend compares the calls.
  DirectPath* direct() const { return channels_.host.direct(); }
  bool reduces_natively(c10::ScalarType dtype, Op op) const { return direct() && direct()->reduces(dtype, op); }

  // Some members run torch.distributed and not this library, so calls send what its calls would and nothing more.
  bool has_foreign_ranks = false;
  bool checks_each_call = false;
  // The forwarding c10d::ProcessGroup, once it has been asked for.
  std::shared_ptr<c10d::ProcessGroup> process_group;
  // In the order of their making.
  std::list<std::pair<std::type_index, std::shared_ptr<Attachment>>> attachments;

  // Records a collective. Throws the group's failure, if it has had one.
  CallRecord enter(const Call& call);
  // Records a collective, waits for all members, and throws MismatchError if their calls differ.
  // Also returns each member's `value`; foreign ranks are taken to have the same.
  std::pair<CallRecord, std::vector<std::int64_t>> agree(const Call& call, std::int64_t value = 0);
  // Records a collective, and runs its `steps` on the direct path. Returns its number.
  std::uint64_t run(const Call& call, DirectPath::Steps steps) {
    throw_if_failed();
    LazyRecord lazy(*this, call);
    try {
      direct()->run(lazy, steps);
    } catch (const std::exception&) {
      fail(lazy.record(), std::current_exception());
    }
    return lazy.record().number;
  }
  // Sends or receives on the direct path.
  void transfer(const CallRecord& record, Message& message) {
    LazyRecord lazy(*this, record);
    try {
      direct()->transfer(lazy, message);
    } catch (const std::exception&) {
      fail(record, std::current_exception());
    }
  }
  // Returns every member's `row`. Runs on messages, so it works even when the ranks' collectives are out of step.
  template <class Row>
  std::vector<Row> share(const CallRecord& record, const Row& row) {
    static_assert(std::is_trivially_copyable_v<Row>);
    std::vector<Row> rows(ranks_.size(), row);
    share_bytes(record, rows.data(), sizeof row);
    return rows;
  }

  // Records a message, and returns the tag for the payload of a send.
  int enter_message(Verb verb, int peer);

  int wait(const CallRecord& record, const Transfer& transfer);
  // Keeps the operation until it is complete, even if the caller drops it.
  Work start(const CallRecord& record, std::vector<Transfer> transfers, std::function<at::Tensor()> finish);
  void barrier(const Call& call);

  // These two fail the group for good, and throw its first failure. A backend's error becomes one of ours.
  [[noreturn]] void fail(const CallRecord& record, const std::exception_ptr& cause);
  [[noreturn]] void disagree(const std::string& details);
  std::exception_ptr failure() const;

  // For StallWatch, from its own thread. interrupt() fails the group as disagree() does, and wakes whoever waits.
  std::optional<CallRecord> last_unsettled_call() const;
  std::optional<Call> call_numbered(std::uint64_t number) const;
  void interrupt(const std::string& details);

  // Checks that the ranks made the same calls and that every message was received, and waits for what is under way.
  void conclude();
  // Ends the group, and hands over what is left to destroy.
  Channels close();

 private:
  // Records a call while its data travels, and publishes a wait only once it is long. Done beforehand, the two would
  // take as long as a small collective.
  class LazyRecord final : public WaitObserver {
   public:
    LazyRecord(Communicator& group, const Call& call) : group_(group), call_(call) {}
    // For a message, which is in no history.
    LazyRecord(Communicator& group, const CallRecord& record) : group_(group), call_(record.call), record_(record) {}

    const CallRecord& record() {
      if (!record_) record_ = group_.append(call_);
      return *record_;
    }
    void on_posted() override { record(); }
    void on_long_wait() override {
      if (!published_) published_.emplace(&group_, record());
    }

   private:
    Communicator& group_;
    const Call& call_;
    std::optional<CallRecord> record_;
    std::optional<PublishedWait> published_;
  };

  void share_bytes(const CallRecord& record, void* rows, std::size_t row_bytes);
  std::vector<std::int64_t> compare(const CallRecord& record, std::int64_t value);
  std::string find_disagreement(const CallRecord& record, std::uint64_t low, std::uint64_t high);
  void throw_if_failed() const {
    if (has_failed_.load(std::memory_order_relaxed)) std::rethrow_exception(failure());
  }
  // Adds a call to the call history and the progress page.
  CallRecord append(const Call& call);
  void forget_completed();
  void drain(bool messages_too);
  void keep_first(const std::exception_ptr& error);
  std::exception_ptr mismatch(const std::string& details) const;
  [[noreturn]] void fail_with(const std::exception_ptr& error);

  int number_;
  std::vector<int> ranks_;
  int rank_ = -1;
  Channels channels_;
  std::atomic<bool> is_closed_ = false;

  // DDP enters calls from autograd's threads, and a backend reports failures on its own.
  mutable std::mutex mutex_;
  CallHistory history_;
  std::exception_ptr failure_;
  std::atomic<bool> has_failed_ = false;  // Whether to take the mutex for failure_; it orders nothing.
  std::list<const Transfer*> awaited_;

  std::list<std::shared_ptr<WorkState>> under_way_;
  std::size_t forget_at_ = 0;
  std::vector<int> sent_to_;
  std::int64_t sends_less_recvs_ = 0;
};

// The library's way into the public handles.
struct Access {
  // Defined beside the context, which holds the group of all ranks.
  static const std::shared_ptr<Communicator>& communicator(const Group& group);
  static Group group(std::shared_ptr<Communicator> communicator) { return Group(std::move(communicator)); }
  static Work work(std::shared_ptr<WorkState> state) { return Work(std::move(state)); }
};

inline Work completed(at::Tensor result) { return Access::work(std::make_shared<WorkState>(std::move(result))); }

}  // namespace idist::detail
