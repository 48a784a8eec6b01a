#include "runtime/collectives/stall_watch.hpp"

#include <bit>
#include <condition_variable>
#include <cstring>
#include <thread>
#include <utility>

#include "runtime/supervision/warning.hpp"

namespace idist::detail {
namespace {

using namespace std::chrono_literals;

constexpr auto tick = 2s;
constexpr const char* last_call_key = "idist/stalled";
constexpr const char* disagreement_key = "idist/disagreement";

struct LastCall {
  CallRecord record;
  int job_rank;
};

// Returns what the members disagree on, if any of them has found that.
std::optional<std::string> compare_last_calls(const Communicator& group, c10d::Store& store, const LastCall& own) {
  if (auto details = read_key(store, disagreement_key)) return details;
  if (const auto text = read_key(store, last_call_key); text && text->size() == sizeof(LastCall)) {
    LastCall other{};
    std::memcpy(&other, text->data(), sizeof other);
    if (const auto call = group.call_numbered(other.record.number); call && *call != other.record.call) {
      std::string details =
          "on call #" + std::to_string(other.record.number) + ":" +
          describe_calls(std::array{other.record.call, *call}, std::array{other.job_rank, own.job_rank});
      write_key(store, disagreement_key, details);
      // A caller that is waiting for a device, or inside DDP, cannot be woken to be told.
      notify("the members of " + group.name() + " disagree " + details);
      return details;
    }
  }
  write_key(store, last_call_key, {reinterpret_cast<const char*>(&own), sizeof own});
  return std::nullopt;
}

struct Watched {
  std::shared_ptr<Communicator> group;
  std::shared_ptr<c10d::Store> store;
  std::uint64_t last_number = 0;
  unsigned quiet_ticks = 0;

  void check() {
    const std::optional<CallRecord> last = group->last_unsettled_call();
    if (!last || group->failure()) return;
    quiet_ticks = std::exchange(last_number, last->number) == last->number ? quiet_ticks + 1 : 0;
    // Ever more rarely, since most long silences are just computation.
    if (quiet_ticks == 0 || (quiet_ticks > 4 && !std::has_single_bit(quiet_ticks) && quiet_ticks % 64 != 0)) return;
    if (const auto details = compare_last_calls(*group, *store, {*last, group->ranks()[group->rank()]})) {
      group->interrupt(*details);
    }
  }
};

}  // namespace

struct StallWatch::Shared {
  std::mutex mutex;
  std::condition_variable stopped;
  bool is_stopped = false;
  std::vector<Watched> arrivals;

  void run() {
    std::vector<Watched> groups;
    std::unique_lock lock(mutex);
    while (!stopped.wait_for(lock, tick, [this] { return is_stopped; })) {
      groups.insert(groups.end(), arrivals.begin(), arrivals.end());
      arrivals.clear();
      lock.unlock();
      for (Watched& watched : groups) watched.check();
      lock.lock();
    }
    arrivals.clear();
  }
};

void StallWatch::watch(const std::shared_ptr<Communicator>& group) {
  if (!group->channels().store || group->size() == 1 || group->direct()) return;
  if (!shared_) {
    shared_ = std::make_shared<Shared>();
    // If the store fails, the task ends with that. The ranks' own calls report whatever it means for the job.
    std::packaged_task<void()> task([shared = shared_] { shared->run(); });
    ended_ = task.get_future();
    std::thread(std::move(task)).detach();
  }
  const std::lock_guard lock(shared_->mutex);
  shared_->arrivals.push_back({group, group->channels().store});
}

void StallWatch::stop() {
  if (!shared_) return;
  {
    const std::lock_guard lock(shared_->mutex);
    shared_->is_stopped = true;
  }
  std::exchange(shared_, nullptr)->stopped.notify_one();
  // Not for ever: it may be waiting for a store whose node has vanished.
  std::exchange(ended_, {}).wait_for(tick);
}

}  // namespace idist::detail
