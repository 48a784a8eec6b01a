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
constexpr const char* post_key = "idist/stalled";
constexpr const char* verdict_key = "idist/disagreement";

struct Post {
  CallRecord stamp;
  int job_rank;
};

// Returns what the members disagree on, if that has come to light.
std::optional<std::string> exchange_posts(const Communicator& group, c10d::Store& store, const Post& own) {
  if (auto verdict = read_key(store, verdict_key)) return verdict;
  if (const auto text = read_key(store, post_key); text && text->size() == sizeof(Post)) {
    Post other{};
    std::memcpy(&other, text->data(), sizeof other);
    if (const auto call = group.call_numbered(other.stamp.number); call && *call != other.stamp.call) {
      std::string verdict =
          "on call #" + std::to_string(other.stamp.number) + ":" +
          describe_calls(std::array{other.stamp.call, *call}, std::array{other.job_rank, own.job_rank});
      write_key(store, verdict_key, verdict);
      // A caller that is waiting for a GPU, or inside DDP, cannot be woken to hear of it.
      notify("the members of " + group.name() + " disagree " + verdict);
      return verdict;
    }
  }
  write_key(store, post_key, {reinterpret_cast<const char*>(&own), sizeof own});
  return std::nullopt;
}

struct Watched {
  std::shared_ptr<Communicator> group;
  std::shared_ptr<c10d::Store> store;
  std::uint64_t last_number = 0;
  unsigned quiet_ticks = 0;

  void look() {
    const std::optional<CallRecord> last = group->last_unsettled_call();
    if (!last || group->failure()) return;
    quiet_ticks = std::exchange(last_number, last->number) == last->number ? quiet_ticks + 1 : 0;
    // Ever more rarely, since most long silences are just computation.
    if (quiet_ticks == 0 || (quiet_ticks > 4 && !std::has_single_bit(quiet_ticks) && quiet_ticks % 64 != 0)) return;
    if (const auto verdict = exchange_posts(*group, *store, {*last, group->ranks()[group->rank()]})) {
      group->interrupt(*verdict);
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
      for (Watched& watched : groups) watched.look();
      lock.lock();
    }
    arrivals.clear();
  }
};

void StallWatch::watch(const std::shared_ptr<Communicator>& group) {
  if (!group->channels().store || group->size() == 1 || group->engine()) return;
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
