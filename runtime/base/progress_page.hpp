// What a C++ worker shows its agent: a page of shared memory, which stays readable while the worker is stuck or
// stopped. The worker makes it, and hands its descriptor to the nearest ancestor that listens at agent_address().
#pragma once

#include <array>
#include <atomic>
#include <csignal>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace idist::progress {

// A caller's first byte. A page of another layout needs another letter, so that an older agent ignores it.
inline constexpr char page_greeting = 'P';

// Abstract Unix sockets. Containers can share those and not their pids, so a name holds the PID namespace too.
inline constexpr std::string_view address_prefix = "idistrun/agent/";
inline std::string agent_address(int pid) {
  std::error_code ignored;
  return std::string(address_prefix) + std::filesystem::read_symlink("/proc/self/ns/pid", ignored).string() + "/" +
         std::to_string(pid);
}

// Has the thread that gets it tell its stack.
inline int stack_signal() { return SIGRTMAX - 3; }

inline constexpr std::size_t group_limit = 64;
inline constexpr std::size_t wait_limit = 32;
inline constexpr std::size_t arrivals_kept = 192;
inline constexpr std::size_t frame_limit = 64;

struct Wait {
  enum Kind : std::int32_t {
    unused,
    blocked,
    joining,  // in initialize()
    queued,   // left to a GPU, which does not say when it is done
  };

  Kind kind;
  std::int32_t group;         // an index into Calls::groups, or -1
  std::int32_t peer;          // of a message, or -1
  std::uint64_t number;       // among the group's collectives, from 1; 0 for any other wait
  std::uint64_t order;        // lower for an earlier wait
  std::array<char, 96> call;  // such as "broadcast(float32[4], from rank 0)"
};

struct Group {
  std::int32_t number;
  std::int32_t first_rank;
  std::int32_t size;
  std::uint64_t entered;
  std::array<std::int64_t, arrivals_kept> arrivals;  // microseconds since the epoch, by number modulo the size
};

struct Calls {
  std::uint32_t joined;
  std::uint32_t group_count;
  std::uint64_t entered;  // in all groups
  std::array<Wait, wait_limit> waits;
  std::array<Group, group_limit> groups;
};

// The agent fills in the first part, raises `asked` and sends the signal. The handler fills in the rest, and then
// copies `asked` to `answered`.
struct StackRequest {
  std::atomic<std::uint32_t> asked;
  std::int64_t system_call;  // that the thread is in, which the signal must not end; or -1
  std::uint64_t stack_pointer;
  std::uint64_t program_counter;

  std::atomic<std::uint32_t> answered;
  std::uint32_t depth;
  std::array<std::uint64_t, frame_limit> addresses;
};

struct Page {
  // A seqlock over `calls`: odd while they are being written. Every change of them is progress.
  std::atomic<std::uint64_t> version;
  std::atomic<std::uint64_t> heartbeats;
  StackRequest stack;
  Calls calls;
};

static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

}  // namespace idist::progress
