// Random collectives through ShmSegment, Node and Heap, with a thread for each member, for ThreadSanitizer to watch.
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <deque>
#include <future>
#include <random>
#include <thread>

#include "tests/conformance/shm_members.hpp"
#include "tests/shm_race/meshes.hpp"

namespace {

using namespace idist::detail;
using namespace idist::detail::shm;
using namespace std::chrono_literals;

constexpr WaitPolicy patient{1min};
constexpr Arithmetic sum{add_words, 1};
// In words: within a post, in one step, in several pieces, and more than a cell or an outbox holds.
constexpr std::array<std::size_t, 8> counts{0, 1, 2, 3, 100, 1100, 2500, 9000};

// Words in the heap or in ordinary memory. Word i is `first` + i.
class Words {
 public:
  Words(std::size_t count, bool in_heap, std::int64_t first) : ordinary_(in_heap ? 0 : count) {
    std::byte* block = in_heap ? Heap::of_this_process().allocate(count * sizeof first) : nullptr;
    words_ = {in_heap ? reinterpret_cast<std::int64_t*>(block) : ordinary_.data(), count};
    std::iota(words_.begin(), words_.end(), first);
  }
  Words(const Words&) = delete;
  // The write races with any member that still reads.
  ~Words() {
    for (std::int64_t& word : words_) word = -1;
    Heap::of_this_process().release(words_.data());
  }

  std::byte* data() const { return reinterpret_cast<std::byte*>(words_.data()); }
  template <class Expected>
  bool are(const Expected& expected) const {
    for (std::size_t index = 0; index < words_.size(); ++index) {
      if (words_[index] != static_cast<std::int64_t>(expected(index))) return false;
    }
    return true;
  }

 private:
  std::vector<std::int64_t> ordinary_;
  std::span<std::int64_t> words_;
};

// Makes one collective, and returns whether its result is right. All members draw the same numbers from `random`.
bool run_one(Node& node, std::mt19937& random) {
  const std::size_t size = node.size(), own = node.own();
  const std::size_t count = counts[random() % counts.size()], bytes = count * sizeof(std::int64_t);
  const std::size_t base = random() % 1000, chosen = random() % size;
  // Nobody's tensor is in the heap, one member's, or everybody's.
  const bool in_heap = std::array{false, own == chosen, true, true}[random() % 4];
  // Long enough for the others to go to sleep.
  if (random() % 8 == 0 && own == chosen) std::this_thread::sleep_for(1ms);

  const OpContext context{base, patient};
  const auto first = static_cast<std::int64_t>(base * own);
  const auto total = [&](std::size_t index) { return base * size * (size - 1) / 2 + size * index; };
  switch (random() % 7) {
    case 0: {
      const Words data(count, in_heap, first);
      return node.all_reduce(context, data.data(), data.data(), bytes, sum) && data.are(total);
    }
    case 1: {
      const Words input(count, in_heap, first), output(count, false, 0);
      return node.all_reduce(context, input.data(), own == chosen ? output.data() : nullptr, bytes, sum) &&
             (own != chosen || output.are(total));
    }
    case 2: {
      const Words input(count * size, in_heap, first), output(count, false, 0);
      return node.reduce_scatter(context, input.data(), output.data(), bytes, sum) &&
             output.are([&](std::size_t index) { return total(own * count + index); });
    }
    case 3: {
      const Words input(count, in_heap, first), output(count * size, false, 0);
      return node.all_gather(context, input.data(), output.data(), bytes) &&
             output.are([&](std::size_t index) { return base * (index / count) + index % count; });
    }
    case 4: {
      const Words data(count, in_heap, first);
      return node.broadcast(context, data.data(), bytes, static_cast<int>(chosen)) &&
             data.are([&](std::size_t index) { return base * chosen + index; });
    }
    case 5: {
      // Each share has a size of its own.
      const auto count_of = [&](std::size_t from, std::size_t to) {
        return counts[(base + from + 3 * to) % counts.size()];
      };
      std::deque<Words> sent, received;
      std::vector<Share> outgoing, incoming;
      for (std::size_t member = 0; member < size; ++member) {
        outgoing.push_back(
            share_at(sent.emplace_back(count_of(own, member), false, first + static_cast<std::int64_t>(member)).data(),
                     count_of(own, member) * sizeof first));
        incoming.push_back(share_at(received.emplace_back(count_of(member, own), false, -1).data(),
                                    count_of(member, own) * sizeof first));
      }
      bool is_right = node.exchange(context, outgoing, incoming);
      for (std::size_t member = 0; member < size; ++member) {
        is_right &= received[member].are([&](std::size_t index) { return base * member + own + index; });
      }
      return is_right;
    }
    default:
      return !node.barrier({own == chosen ? base + 1 : base, patient});
  }
}

template <class Body>
auto start_threads(const std::vector<std::unique_ptr<Node>>& members, Body body) {
  std::vector<std::future<std::invoke_result_t<Body, Node&>>> threads;
  threads.reserve(members.size());
  for (const auto& member : members) threads.push_back(std::async(std::launch::async, body, std::ref(*member)));
  return threads;
}

TEST_CASE("random collectives give every member the right result") {
  const auto seed = test_seed();
  const int size = GENERATE(2, 3, 5);
  CAPTURE(seed, size);
  const auto members = make_members(size);
  auto wrong_results = start_threads(members, [&](Node& node) {
    std::mt19937 random(seed + size);
    int wrong = 0;
    for (int turn = 0; turn < 200; ++turn) wrong += run_one(node, random) ? 0 : 1;
    return wrong;
  });
  for (auto& wrong : wrong_results) CHECK(wrong.get() == 0);
}

TEST_CASE("when members give up at once, from any thread, all fail with one whole reason") {
  for (int round = 0; round < 20; ++round) {
    const auto members = make_members(3);
    auto reasons = start_threads(members, [&](Node& node) -> std::string {
      std::jthread aborter;
      try {
        for (int turn = 0;; ++turn) {
          if (turn == round && node.own() > 0) aborter = std::jthread([&] { node.segment().give_up("it left"); });
          if (turn == round + round % 3 && node.own() == 1) node.segment().give_up("it left");
          node.barrier({0, patient});
        }
      } catch (const std::runtime_error& error) {
        return error.what();
      }
    });
    const std::string first = reasons[0].get();
    CHECK_THAT(first, Catch::Matchers::Matches("shm was given up by rank [12]: it left"));
    CHECK(reasons[1].get() == first);
    CHECK(reasons[2].get() == first);
  }
}

}  // namespace
