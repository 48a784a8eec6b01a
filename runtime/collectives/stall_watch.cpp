#include "runtime/collectives/stall_watch.hpp"

#include <bit>
#include <thread>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <utility>

#include "runtime/base/bytes.hpp"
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
  if (store.check({disagreement_key})) return store.get_to_str(disagreement_key);
  const std::string posted = store.check({last_call_key}) ? store.get_to_str(last_call_key) : "";
  if (posted.size() == sizeof(LastCall)) {
    const auto other = value_at<LastCall>(posted.data());
    if (const auto call = group.call_numbered(other.record.number); call && *call != other.record.call) {
      std::string details =
          "on call #" + std::to_string(other.record.number) + ":" +
          describe_calls(std::array{other.record.call, *call}, std::array{other.job_rank, own.job_rank});
      store.set(disagreement_key, details);
      // A caller that is waiting for a device, or inside DDP, cannot be woken to be told.
      notify("the members of " + group.name() + " disagree " + details);
      return details;
    }
  }
  store.set(last_call_key, idist::bytes_of(own));
  return std::nullopt;
}

}  // namespace

struct StallWatch::Watched {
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
    if (const auto details = compare_last_calls(*group, *store, {*last, group->job_rank()})) {
      group->interrupt(*details);
    }
  }
};

void StallWatch::watch(const std::shared_ptr<Communicator>& group) {
  if (!group->channels().store || group->size() == 1 || group->direct()) return;
  if (!arrivals_) {
    arrivals_ = std::make_shared<Arrivals>();
    // If the store fails, the task ends with that. The ranks' own calls report whatever it means for the job.
    std::packaged_task<void()> task([arrivals = arrivals_, stopped = stop_.get_future()] {
      std::list<Watched> groups;
      while (stopped.wait_for(tick) == std::future_status::timeout) {
        arrivals->withLock([&](auto& added) { groups.splice(groups.end(), added); });
        for (Watched& watched : groups) watched.check();
      }
    });
    ended_ = task.get_future();
    std::thread(std::move(task)).detach();
  }
  arrivals_->withLock([&](auto& added) { added.push_back({group, group->channels().store}); });
}

void StallWatch::stop() {
  if (!arrivals_) return;
  std::exchange(arrivals_, nullptr)->withLock([](auto& added) { added.clear(); });
  std::exchange(stop_, {}).set_value();
  // Not for ever: it may be waiting for a store whose node has vanished.
  ended_.wait_for(tick);
}

}  // namespace idist::detail
