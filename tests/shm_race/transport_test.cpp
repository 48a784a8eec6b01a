// Random collectives between nodes, over real sockets and rings, with a thread for each member.
#include "runtime/backends/cpu/internode/transport.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <latch>

#include "tests/conformance/shm_members.hpp"
#include "tests/shm_race/meshes.hpp"

namespace {

using namespace idist::detail;
using namespace idist::detail::shm;
using namespace std::chrono_literals;
using Row = std::vector<std::int64_t>;

std::byte* start_of(Row& row) { return reinterpret_cast<std::byte*>(row.data()); }

// One member's part in a collective on 64-bit integers.
struct Trial {
  Trial(int own, int size, Collective::Kind kind, std::size_t count, int root) {
    const auto given = [&](int member, std::size_t first, std::size_t length) {
      Row row(length);
      std::iota(row.begin(), row.end(), (std::int64_t{1} << 24) * member * member + static_cast<std::int64_t>(first));
      return row;
    };
    const auto append = [](Row& row, const Row& more) { row.insert(row.end(), more.begin(), more.end()); };
    const auto sum = [&](std::size_t first) {
      Row row(count);
      for (int member = 0; member < size; ++member)
        std::ranges::transform(row, given(member, first, count), row.begin(), std::plus());
      return row;
    };
    const auto count_of = [&](int from, int to) { return count * ((from + 2 * to) % 3); };
    const bool is_in_place =
        kind == Collective::AllReduce || kind == Collective::Reduce || kind == Collective::Broadcast;
    input = given(own, 0,
                  kind == Collective::ReduceScatter ? count * size
                  : kind == Collective::Exchange    ? 2 * count
                                                    : count);
    if (kind == Collective::AllReduce || kind == Collective::Reduce) expected = sum(0);
    if (kind == Collective::Reduce && own != root) expected = input;
    if (kind == Collective::ReduceScatter) expected = sum(own * count);
    if (kind == Collective::Broadcast) expected = given(root, 0, count);
    for (int member = 0; member < size; ++member) {
      if (kind == Collective::AllGather) append(expected, given(member, 0, count));
      if (kind == Collective::Exchange) append(expected, given(member, 0, count_of(member, own)));
    }
    output = is_in_place ? input : Row(expected.size(), -1);
    std::size_t offset = 0;
    for (int member = 0; kind == Collective::Exchange && member < size; ++member) {
      outgoing.push_back(share_at(input.data(), 8 * count_of(own, member)));
      incoming.push_back(share_at(output.data() + offset, 8 * count_of(member, own)));
      offset += count_of(member, own);
    }
    const bool has_size = kind != Collective::Barrier && kind != Collective::Exchange;
    collective = {
        kind,    start_of(is_in_place ? output : input), start_of(output), has_size ? 8 * count : 0, root, outgoing,
        incoming};
  }

  bool run(InterNodeTransport& transport, std::uint64_t signature, std::chrono::milliseconds timeout = 1min) const {
    return transport.run({2 * signature, {timeout}}, collective, {add_words, {add_words, 1}});
  }

  Row input, output, expected;
  std::vector<Share> outgoing, incoming;
  Collective collective{};
};

template <class Body>
std::string error_of(const Body& body) try {
  body();
  return "";
} catch (const std::exception& error) {
  return error.what();
}

TEST_CASE("collectives between nodes are right, and one that the members differ on writes nothing and harms no other") {
  const auto [nodes, least, extra] =
      GENERATE(table<int, int, int>({{2, 1, 0}, {2, 2, 1}, {3, 1, 1}, {3, 2, 0}, {7, 1, 0}}));
  CAPTURE(test_seed(), nodes, least, extra);
  std::mt19937 layout(test_seed());
  const Meshes group(random_leaders(layout, nodes, least, extra));
  const int size = group.topology.size();
  const auto wrong_turns = Meshes::play(size, [&](int own) {
    InterNodeTransport transport(group.members[own], /*may_spin=*/false);
    // All members draw the same numbers.
    std::mt19937 random(test_seed() + size);
    const auto draw = [&](int turn) {
      const auto kind = static_cast<Collective::Kind>(turn % (Collective::Exchange + 1));
      // Up to more pieces than are under way at once.
      const std::size_t most =
          kind == Collective::ReduceScatter || kind >= Collective::AllGather ? 600'000 / size : 350'000;
      const std::size_t count = std::array<std::size_t, 6>{0, 1, 9, 3000, 32768, most}[random() % 6];
      return Trial(own, size, kind, count, static_cast<int>(random() % size));
    };
    std::vector<int> wrong;
    for (int turn = 0; turn < 63; ++turn) {
      const Trial trial = draw(turn);
      if (random() % 3 == 0) {
        const Trial other = draw(static_cast<int>(random() % 7));
        const bool differs = std::cmp_equal(random() % size, own);
        const Trial& tried = differs ? other : trial;
        const Row before = tried.output;
        if (tried.run(transport, differs ? 1 : 2) || tried.output != before) wrong.push_back(-turn);
      }
      if (!trial.run(transport, 2) || trial.output != trial.expected) wrong.push_back(turn);
    }
    return wrong;
  });
  for (const std::vector<int>& turns : wrong_turns) {
    CAPTURE(turns);
    CHECK(turns.empty());
  }
}

TEST_CASE("every member names the one that is gone or late, also those that never speak with it") {
  const bool is_gone = GENERATE(true, false);
  const int calls_before = GENERATE(0, 1);
  CAPTURE(is_gone, calls_before);
  Meshes group({0, 0, 2, 3, 4, 5, 6, 7, 7});
  std::latch ready(9);
  const auto errors = Meshes::play(9, [&](int own) {
    // Only the last member's mesh goes with its thread.
    InterNodeTransport transport(own == 8 && is_gone ? std::move(group.members[own]) : group.members[own], false);
    const Trial trial(own, 9, Collective::AllReduce, 1, 0);
    for (int call = 0; call < calls_before; ++call) trial.run(transport, 1);
    ready.arrive_and_wait();
    // One times out, and the others hear of it.
    return own == 8 ? "" : error_of([&] { trial.run(transport, 1, !is_gone && own == 3 ? 1s : 1min); });
  });
  for (const std::string& error : std::span(errors).first(8)) {
    CHECK(error ==
          (is_gone ? "shm lost rank 8, which ended or left" : "shm timed out after 1000 ms of waiting for rank 8"));
  }
}

TEST_CASE("a share of another size than its receiver expects fails both, even where whole pieces fit") {
  const Meshes group({0, 1});
  const auto errors = Meshes::play(2, [&](int own) {
    InterNodeTransport transport(group.members[own], false);
    std::vector<std::byte> bytes(own == 0 ? 2 << 20 : 1 << 20);
    std::array<Share, 2> some, none;
    some[1 - own] = bytes;
    const Collective exchange{
        .kind = Collective::Exchange, .outgoing = own == 0 ? some : none, .incoming = own == 0 ? none : some};
    return error_of([&] {
      transport.run({0, {1min}}, exchange, {});
      transport.run({0, {1min}}, {Collective::Barrier}, {});
    });
  });
  CHECK(errors[1] == "rank 0 sent 2097152 bytes to rank 1, which expected 1048576");
  CHECK(errors[0] == "shm was given up by rank 1: " + errors[1]);
}

TEST_CASE("a caller without the secret is told nothing, and idle callers keep no member out") {
  const Meshes group({0, 1});
  const auto call = [&] {
    Socket socket = dial(group.contacts[1].address);
    REQUIRE(::fcntl(socket.get(), F_SETFL, 0) == 0);
    return socket;
  };
  const Socket stranger = call();
  // All zeros would be member 0, asking for its link.
  const std::string guess(4096, '\0');
  REQUIRE(::send(stranger.get(), guess.data(), guess.size(), MSG_NOSIGNAL) == std::ssize(guess));
  char answer = 0;
  CHECK(::recv(stranger.get(), &answer, 1, 0) <= 0);

  std::vector<Socket> idle(200);
  std::ranges::generate(idle, call);
  CHECK(::recv(idle.front().get(), &answer, 1, 0) == 0);
  const auto are_right = Meshes::play(2, [&](int own) {
    InterNodeTransport transport(group.members[own], false);
    const Trial trial(own, 2, Collective::AllReduce, 5, 0);
    return static_cast<int>(trial.run(transport, 1) && trial.output == trial.expected);
  });
  CHECK(are_right == std::vector{1, 1});
}

TEST_CASE("the search for a straggler follows whom each member waits for, to one that waits for nobody") {
  const Meshes meshes({0, 1, 2, 3});
  meshes.members[1]->awaited = 3;
  meshes.members[3]->awaited = 2;
  CHECK(meshes.members[0]->find_straggler(1) == 2);
}

}  // namespace
