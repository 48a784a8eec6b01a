// The part of PMIx's binary interface that the helper uses. It is the same from libpmix 3 on, so the launcher builds
// without PMIx's headers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace idistrun::pmix::abi {

using Status = int;
inline constexpr Status success = 0;
inline constexpr Status not_supported = -47;
inline constexpr Status done_at_once = -157;  // so no callback follows

inline constexpr std::uint32_t every_rank = UINT32_MAX - 1;

enum class Type : std::uint16_t { undefined = 0, flag = 1, string = 3, uint32 = 14 };

struct Process {
  std::array<char, 256> name_space{};
  std::uint32_t rank = 0;
};

struct Info {
  std::array<char, 512> key{};
  std::uint32_t directives = 0;
  alignas(void*) Type type{};
  union {
    std::array<void*, 3> largest;
    bool flag;
    const char* string;
    std::uint32_t uint32;
  } value{};
};

using Done = void (*)(Status status, void* context);
using Fenced = void (*)(Status status, const char* data, std::size_t size, void* context, void (*release)(void*),
                        void* released);

// What libpmix calls in its host. It takes each that is null as not supported.
struct Host {
  Status (*connected)(const Process* process, void* object, Done done, void* context) = nullptr;
  Status (*finalized)(const Process* process, void* object, Done done, void* context) = nullptr;
  Status (*aborted)(const Process* process, void* object, int code, const char* text, Process* targets,
                    std::size_t target_count, Done done, void* context) = nullptr;
  Status (*fence)(const Process* members, std::size_t member_count, const Info* info, std::size_t info_count,
                  char* data, std::size_t size, Fenced done, void* context) = nullptr;
  std::array<void*, 13> between{};
  void (*log)(const Process* process, const Info* entries, std::size_t entry_count, const Info* info,
              std::size_t info_count, Done done, void* context) = nullptr;
  std::array<void*, 48> after{};  // more than any release has
};

using ServerInit = Status(Host* host, Info* info, std::size_t info_count);
using RegisterNamespace = Status(const char* name_space, int local_size, Info* info, std::size_t info_count, Done done,
                                 void* context);
using RegisterClient = Status(const Process* process, std::uint32_t user, std::uint32_t group, void* object, Done done,
                              void* context);
using SetupFork = Status(const Process* process, char*** environment);
using ErrorString = const char*(Status status);

}  // namespace idistrun::pmix::abi
