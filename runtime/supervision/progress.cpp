#include "runtime/supervision/progress.hpp"

#include <algorithm>
#include <chrono>
#include <mutex>
#include <utility>

#include "runtime/supervision/agent_link.hpp"

namespace idist::detail {
namespace {

using progress::Wait;

// All of these have trivial destructors: a backend's thread may publish while the process exits.
std::mutex page_mutex;
std::array<const Communicator*, progress::group_limit> published_groups{};
std::array<std::optional<Call>, progress::wait_limit> described_calls{};  // whose text each slot still holds

template <class Change>
void change_page(const Change& change) {
  progress::Page* page = progress_page();
  if (!page) return;
  const std::lock_guard lock(page_mutex);
  const std::uint64_t version = page->version.load(std::memory_order_relaxed);
  page->version.store(version + 1, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_release);
  change(page->calls, version);
  page->version.store(version + 2, std::memory_order_release);
}

int index_of(const progress::Calls& calls, const Communicator* group) {
  const auto known = std::span(published_groups).first(calls.group_count);
  const auto found = std::ranges::find(known, group);
  return found == known.end() ? -1 : static_cast<int>(found - known.begin());
}

// Returns the slot, or -1 if all are taken. The earliest waits then stay, and they are the ones that matter.
int add_wait(progress::Calls& calls, Wait::Kind kind, int group, const CallRecord& record, std::uint64_t order) {
  const auto slot = std::ranges::find(calls.waits, Wait::unused, &Wait::kind) - calls.waits.begin();
  if (slot == std::ssize(calls.waits)) return -1;
  Wait& wait = calls.waits[slot];
  wait.kind = kind;
  wait.group = group;
  wait.peer = record.call.is_message() ? record.call.root : -1;
  wait.number = record.number;
  wait.order = order;
  if (std::exchange(described_calls[slot], record.call) != record.call) {
    Call shown = record.call;
    shown.op = Call::none;
    wait.call[describe(shown).copy(wait.call.data(), wait.call.size() - 1)] = '\0';
  }
  return static_cast<int>(slot);
}

void forget_queued(progress::Calls& calls) {
  for (Wait& wait : calls.waits) {
    if (wait.kind == Wait::queued) wait.kind = Wait::unused;
  }
}

}  // namespace

void publish_new_context() {
  change_page([](progress::Calls& calls, std::uint64_t /*order*/) {
    calls.joined = calls.group_count = 0;
    forget_queued(calls);
  });
}

void publish_joined() {
  change_page([](progress::Calls& calls, std::uint64_t /*order*/) { calls.joined = 1; });
}

void publish_group(const Communicator* group, int number, std::span<const int> ranks) {
  change_page([&](progress::Calls& calls, std::uint64_t /*order*/) {
    if (calls.group_count == progress::group_limit) return;
    published_groups[calls.group_count] = group;
    calls.groups[calls.group_count++] = {number, ranks.front(), static_cast<std::int32_t>(ranks.size())};
  });
}

void publish_call(const Communicator* group, const CallRecord& record) {
  change_page([&](progress::Calls& calls, std::uint64_t order) {
    ++calls.entered;
    const int index = index_of(calls, group);
    if (index < 0) return;
    const auto now = std::chrono::system_clock::now().time_since_epoch();
    calls.groups[index].entered = record.number;
    calls.groups[index].arrivals[record.number % progress::arrivals_kept] = now / std::chrono::microseconds(1);
    if (!record.call.on_device) return;
    forget_queued(calls);
    add_wait(calls, Wait::queued, index, record, order);
  });
}

PublishedWait::PublishedWait(const Communicator* group, const CallRecord& record) {
  change_page([&](progress::Calls& calls, std::uint64_t order) {
    const int index = index_of(calls, group);
    if (!group || index >= 0) slot_ = add_wait(calls, group ? Wait::blocked : Wait::joining, index, record, order);
  });
}

void PublishedWait::end() {
  change_page([this](progress::Calls& calls, std::uint64_t /*order*/) {
    if (slot_ >= 0) calls.waits[std::exchange(slot_, -1)].kind = Wait::unused;
  });
}

}  // namespace idist::detail
