#include "launcher/diagnosis/straggler.hpp"

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <functional>
#include <random>

#include "launcher/diagnosis/clock_offset.hpp"

namespace idistrun::diagnosis {
namespace {

using Catch::Matchers::ContainsSubstring, Catch::Matchers::Matches;

struct Moment {
  int rank;
  int step;
  double time;
};

struct Report {
  double time;
  membership::Reason reason;
};

// Ten minutes of four ranks that each work for so many seconds, and then meet. The surveys come as the trail asks.
std::vector<Report> reports_on(const std::function<double(const Moment&)>& work) {
  constexpr int ranks = 4;
  constexpr std::size_t arrivals_kept = 64;
  constexpr double window = 60, epoch = 1.7e9;
  Snapshot job;
  for (int rank = 0; rank < ranks; ++rank) {
    job.push_back({.rank = rank,
                   .host = "n" + std::to_string(rank),
                   .answered = true,
                   .said = {.groups = {{.name = "0", .size = ranks}}}});
  }
  StragglerTrail trail(window);
  std::vector<Report> reports;
  double now = 0, survey = 6;
  for (int step = 0; now < 600; ++step) {
    const double began = now;
    for (RankState& state : job) {
      const double arrival = began + work({state.rank, step, began});
      GroupProgress& group = state.said.groups[0];
      ++group.entered;
      group.arrivals.push_back(static_cast<std::int64_t>((epoch + arrival) * 1e6));
      if (group.arrivals.size() > arrivals_kept) group.arrivals.erase(group.arrivals.begin());
      now = std::max(now, arrival);
    }
    if (now < survey) continue;
    if (const auto found = trail.take(job); found && found->is_news) reports.push_back({now, found->reason});
    survey = now + trail.next_survey().value_or(window / 8);
  }
  return reports;
}

TEST_CASE("a slow rank is named after a minute with its cost, and again when it has lasted twice as long") {
  const double step = GENERATE(0.01, 0.2, 1.0);
  const auto reports = reports_on([&](const Moment& at) { return at.rank == 2 ? 2 * step : step; });
  REQUIRE((reports.size() >= 3 && reports.size() <= 4));
  CHECK((reports[0].time >= 60 && reports[0].time < 75 && reports[1].time >= 120));
  CHECK((reports[0].reason.rank == 2 && reports[0].reason.host == "n2"));
  CHECK_THAT(reports[0].reason.text, ContainsSubstring("straggler: rank 2 on n2") && Matches(".* 5[01]% .*"));
}

TEST_CASE("a slow rank is found among noise, beside a slow neighbour, and when it begins late") {
  std::mt19937 dice(GENERATE(1, 2, 3));
  std::uniform_real_distribution noise(0.08, 0.12);
  const auto reports =
      reports_on([&](const Moment& at) { return noise(dice) * (at.rank >= 2 && at.time > 200 ? 1.6 : 1); });
  REQUIRE_FALSE(reports.empty());
  CHECK((reports[0].reason.rank >= 2 && reports[0].time > 255 && reports[0].time < 300));
}

TEST_CASE("noise, uneven phases and small delays are no stragglers") {
  std::mt19937 dice(GENERATE(1, 2, 3));
  const double step = GENERATE(0.02, 0.2, 2.0);
  std::function<double(const Moment&)> work;
  SECTION("all ranks vary much") {
    work = [&](const Moment& /*at*/) { return step * std::exponential_distribution(1.0)(dice); };
  }
  SECTION("they take turns") {
    work = [&](const Moment& at) { return at.step % 4 == at.rank ? 3 * step : step; };
  }
  SECTION("each has a slow half minute") {
    work = [&](const Moment& at) { return static_cast<int>(at.time / 30) % 4 == at.rank ? 3 * step : step; };
  }
  SECTION("rank 0 saves and evaluates") {
    work = [&](const Moment& at) { return at.rank == 0 && at.step % 50 == 49 ? 40 * step : step; };
  }
  SECTION("one is always a little late") {
    work = [&](const Moment& at) { return at.rank == 1 ? 1.1 * step : step; };
  }
  CAPTURE(step);
  CHECK(reports_on(work).empty());
}

TEST_CASE("a node's clock is corrected to within a message's way, and not for a slow network") {
  const auto offset_found = [](std::int64_t ahead, std::int64_t way) {
    return clock_offset({1000, 1000 + way + ahead, 5000 + way + ahead, 5000 + 2 * way});
  };
  CHECK(offset_found(20'000, 100) == 19'900);
  CHECK(offset_found(-20'000, 100) == -19'900);
  CHECK(offset_found(0, 300'000) == 0);
}

}  // namespace
}  // namespace idistrun::diagnosis
