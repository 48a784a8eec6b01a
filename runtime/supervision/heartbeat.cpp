// heartbeat() and section(): writes this process's heartbeat page, which is made at their first use.
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <idist/supervision.hpp>
#include <mutex>
#include <span>
#include <utility>

#include "runtime/base/heartbeat_page.hpp"
#include "runtime/supervision/agent_link.hpp"

namespace idist {
namespace {

// These have trivial destructors, since a thread may beat while the process exits.
std::mutex beat_mutex;
std::atomic<heartbeats::Page*> beat_page;
bool has_offered_page = false;
std::uint64_t last_serial = 0;

// A child has sections of its own, and so gets a page of its own.
void forget_page_in_children() {
  ::pthread_atfork([] { beat_mutex.lock(); }, [] { beat_mutex.unlock(); },
                   [] {
                     beat_page = nullptr;
                     has_offered_page = false;
                     beat_mutex.unlock();
                   });
}

void end_watch() {
  if (heartbeats::Page* page = beat_page) std::atomic_ref(page->is_watched).store(0, std::memory_order_relaxed);
}

// exit() destroys its thread's objects first, ahead of all static objects and exit handlers.
struct WatchedThread {
  ~WatchedThread() {
    if (::syscall(SYS_gettid) == ::getpid()) end_watch();
  }
};

void begin_watch(heartbeats::Page& page) {
  static thread_local const WatchedThread thread;
  // For a program in which only other threads beat.
  [[maybe_unused]] static const int registered = std::atexit(end_watch);
  std::atomic_ref(page.is_watched).store(1, std::memory_order_relaxed);
}

void count_beat(heartbeats::Page& page) { std::atomic_ref(page.beats).fetch_add(1, std::memory_order_release); }

template <class Change>
void beat(const Change& change) {
  static std::once_flag registered;
  std::call_once(registered, forget_page_in_children);
  const std::lock_guard lock(beat_mutex);
  if (!std::exchange(has_offered_page, true)) {
    beat_page = static_cast<heartbeats::Page*>(
        detail::share_with_agent(heartbeats::page_greeting, sizeof(heartbeats::Page), /*awaits_answer=*/true));
  }
  if (!beat_page) return;
  change(*beat_page);
  count_beat(*beat_page);
}

void set_name(std::span<char> field, std::string_view name) { field[name.copy(field.data(), field.size() - 1)] = '\0'; }

void set_number(heartbeats::Page& page, std::string_view name, double value) {
  const auto known = std::span(page.numbers).first(page.number_count);
  const auto found = std::ranges::find_if(
      known, [&](const heartbeats::Number& each) { return each.name.data() == name.substr(0, each.name.size() - 1); });
  const std::size_t index = found - known.begin();
  if (index == page.numbers.size()) return;
  page.numbers[index].value = value;
  if (found != known.end()) return;
  set_name(page.numbers[index].name, name);
  std::atomic_ref(page.number_count).store(index + 1, std::memory_order_release);
}

void set_step(heartbeats::Page& page, std::int64_t step) {
  page.last_step = {step, std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1)};
  if (page.first_step.nanoseconds == 0) page.first_step = page.last_step;
}

}  // namespace

void detail::note_step(std::int64_t step) {
  beat([&](heartbeats::Page& page) { set_step(page, step); });
}

void heartbeat() {
  detail::count_progress();
  if (heartbeats::Page* page = beat_page) count_beat(*page);
}

void heartbeat(std::int64_t step, std::initializer_list<std::pair<std::string_view, double>> numbers) {
  beat([&](heartbeats::Page& page) {
    set_step(page, step);
    for (const auto& [name, value] : numbers) set_number(page, name, value);
    begin_watch(page);
  });
}

Section::Section(std::string_view name, std::chrono::duration<double> timeout) {
  beat([&](heartbeats::Page& page) {
    auto* const slot = std::ranges::find(page.sections, 0, &heartbeats::Section::serial);
    if (slot == page.sections.end()) return;
    slot->timeout = timeout.count();
    set_name(slot->name, name);
    std::atomic_ref(slot->serial).store(serial_ = ++last_serial, std::memory_order_release);
  });
}

Section::~Section() {
  beat([&](heartbeats::Page& page) {
    for (heartbeats::Section& slot : page.sections) {
      if (slot.serial == serial_) slot.serial = 0;
    }
  });
}

}  // namespace idist
