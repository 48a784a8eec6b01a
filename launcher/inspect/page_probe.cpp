// Reads a C++ worker's progress page. The worker can write anything there, so every count and text is bounded here.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <span>

#include "launcher/inspect/probe.hpp"
#include "runtime/base/progress_page.hpp"

namespace idistrun::inspect {
namespace {

namespace progress = idist::progress;

diagnosis::GroupProgress read_group(const progress::Group& group) {
  diagnosis::GroupProgress read{std::to_string(group.number), group.first_rank, group.size,
                                static_cast<std::int64_t>(group.entered)};
  for (auto back = std::min<std::uint64_t>(group.entered, progress::arrivals_kept); back > 0; --back) {
    read.arrivals.push_back(group.arrivals[(group.entered - back + 1) % progress::arrivals_kept]);
  }
  return read;
}

diagnosis::Wait read_wait(const progress::Wait& wait, const std::vector<diagnosis::GroupProgress>& groups) {
  const std::string call(wait.call.data(), strnlen(wait.call.data(), wait.call.size()));
  const auto open = std::min(call.find('('), call.size());
  diagnosis::Wait read{.operation = call.substr(0, open),
                       .number = static_cast<std::int64_t>(wait.number),
                       .joining = wait.kind == progress::Wait::joining,
                       .queued = wait.kind == progress::Wait::queued};
  if (call.size() > open + 2) read.data = call.substr(open + 1, call.size() - open - 2);
  if (wait.group >= 0 && wait.group < std::ssize(groups)) read.group = groups[wait.group].id();
  if (wait.peer >= 0) read.peers = {wait.peer};
  return read;
}

diagnosis::SelfReport read_calls(const progress::Calls& calls) {
  diagnosis::SelfReport said{.joined = calls.joined != 0};
  const auto count = std::min<std::size_t>(calls.group_count, progress::group_limit);
  std::ranges::transform(std::span(calls.groups).first(count), std::back_inserter(said.groups), read_group);
  std::set<std::pair<int, std::uint64_t>> unfinished;
  const progress::Wait* first = nullptr;
  // Initialising explains the waits inside it, and a certain wait is better than one that may be over.
  const auto precedence = [](const progress::Wait& wait) {
    return std::pair(wait.kind == progress::Wait::queued, wait.order);
  };
  for (const progress::Wait& wait : calls.waits) {
    if (wait.kind == progress::Wait::unused) continue;
    if (wait.kind == progress::Wait::blocked && wait.number > 0) unfinished.emplace(wait.group, wait.number);
    if (!first || precedence(wait) < precedence(*first)) first = &wait;
  }
  if (first) said.wait = read_wait(*first, said.groups);
  said.collectives = static_cast<std::int64_t>(calls.entered - unfinished.size());
  return said;
}

class PageProbe final : public Probe {
 public:
  PageProbe(const process::Vitals& vitals, progress::Page* page) : Probe(vitals), page_(page) {}
  ~PageProbe() override { munmap(page_, sizeof *page_); }

  bool ends_at_exec() const override { return false; }
  bool has_pulse() const override { return true; }

  // A torn reading of the waits comes with a new version, and so counts as progress.
  void pulse() override {
    const bool waits =
        std::ranges::any_of(page_->calls.waits, [](const auto& wait) { return wait.kind != wait.unused; });
    observe(page_->version.load(std::memory_order_acquire), page_->heartbeats.load(std::memory_order_relaxed), waits);
  }

  void ask(bool for_stack) override {
    pulse();
    awaits_stack_ = has_stack_ = false;
    if (!for_stack || !can_run() || !process::would_catch(pid(), progress::stack_signal())) return;
    const auto call = process::interruptible_call(pid());
    if (!call) return;
    // A resumed sleep may start over, so one that is still the same is not disturbed twice.
    const std::string moment = call->text + std::to_string(page_->version.load());
    has_stack_ = call->number >= 0 && moment == stack_moment_ && !addresses_.empty();
    if (has_stack_) return;
    stack_moment_ = moment;
    addresses_.clear();
    progress::StackRequest& request = page_->stack;
    request.system_call = call->number;
    request.stack_pointer = call->stack_pointer;
    request.program_counter = call->program_counter;
    request.asked.store(++requests_, std::memory_order_release);
    process::signal_main_thread(pid(), progress::stack_signal());
    awaits_stack_ = true;
    give_up_at_ = Time::clock::now() + timeout;
  }

  bool is_ready() override {
    const progress::StackRequest& request = page_->stack;
    if (awaits_stack_ && request.answered.load(std::memory_order_acquire) == requests_) {
      const auto told = std::span(request.addresses).first(std::min<std::size_t>(request.depth, progress::frame_limit));
      addresses_.assign(told.begin(), told.end());
      awaits_stack_ = false;
      has_stack_ = true;
    }
    return !awaits_stack_ || Time::clock::now() >= give_up_at_;
  }

  Answer answer() const override {
    // A worker that was stopped while it wrote never finishes. The last copy then has to do.
    constexpr int attempts = 100;
    const auto calls = std::make_unique<progress::Calls>();
    for (int attempt = 0; attempt < attempts; ++attempt) {
      const std::uint64_t version = page_->version.load(std::memory_order_acquire);
      std::memcpy(calls.get(), &page_->calls, sizeof *calls);
      std::atomic_thread_fence(std::memory_order_acquire);
      if (version % 2 == 0 && page_->version.load(std::memory_order_relaxed) == version) break;
    }
    return {read_calls(*calls), true, has_stack_, has_stack_ ? addresses_ : std::vector<std::uint64_t>()};
  }

 private:
  static constexpr std::chrono::milliseconds timeout{1500};

  progress::Page* page_;
  std::uint32_t requests_ = 0;
  bool awaits_stack_ = false;
  bool has_stack_ = false;
  Time give_up_at_;
  std::string stack_moment_;
  std::vector<std::uint64_t> addresses_;
};

}  // namespace

void* map_page(int memory, std::size_t size) {
  // Memory that could shrink would end this process with SIGBUS.
  const int seals = fcntl(memory, F_GET_SEALS);
  struct stat facts{};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(memory, &facts) != 0 ||
      std::cmp_not_equal(facts.st_size, size))
    return nullptr;
  void* page = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
  return page == MAP_FAILED ? nullptr : page;
}

std::shared_ptr<Probe> make_page_probe(const process::Vitals& vitals, int memory) {
  void* page = map_page(memory, sizeof(progress::Page));
  return page ? std::make_shared<PageProbe>(vitals, static_cast<progress::Page*>(page)) : nullptr;
}

}  // namespace idistrun::inspect
