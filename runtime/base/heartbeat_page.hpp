// What a process tells its agent of its training: heartbeats, its step, some numbers and the sections that it is in.
// It is shared memory, which the process hands over at its first heartbeat or section.
// runtime/python/idistrun/_page.py writes the same layout.
#pragma once

#include <array>
#include <cstdint>

namespace idist::heartbeats {

// A caller's first byte. The agent hangs up once it has the page. Another layout needs another letter.
inline constexpr char page_greeting = 'B';

// Names end at a NUL.
struct Number {
  double value;
  std::array<char, 56> name;
};

struct Section {
  std::uint64_t serial;  // 0 if the slot is free. Written last, and higher for a later section
  double timeout;        // in seconds; 0 for none, and infinity for no limit at all
  std::array<char, 112> name;
};

struct Step {
  std::int64_t number;
  std::int64_t nanoseconds;  // by the process's monotonic clock; 0 if it has told no step
};

struct Page {
  std::uint64_t beats;       // also counts the start and the end of each section
  std::uint64_t is_watched;  // so its silence is a hang
  std::uint64_t holds_term;  // it answers SIGTERM only at a collective of all ranks, and has not done so yet
  std::uint64_t number_count;
  Step first_step;
  Step last_step;
  std::array<Number, 32> numbers;
  std::array<Section, 16> sections;
};

static_assert(sizeof(Page) == 4160);

}  // namespace idist::heartbeats
