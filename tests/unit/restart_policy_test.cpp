#include "rendezvous/protocol/restart_policy.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <vector>

namespace idistrun::membership {
namespace {

using namespace std::chrono_literals;
using Catch::Matchers::ContainsSubstring;

struct FailingJob {
  RestartDecision fail(const Failure& failure, Duration lasted = 1s) {
    const RestartDecision decision = decide_restart(policy, streak, failure, lasted);
    streak = decision.streak;
    return decision;
  }
  bool restarts_at_once(const Failure& failure, Duration lasted = 1s) {
    const RestartDecision decision = fail(failure, lasted);
    return decision.refusal.empty() && decision.pause == 0s;
  }

  RestartPolicy policy{.longest_pause = 10s, .same_failure_limit = 3};
  FailureStreak streak;
};

Failure error_at(std::int64_t step) { return {1, "ValueError", ToldStep{.number = step}}; }
Failure error_without_step() { return {1, "ValueError"}; }
Failure kill_at(std::int64_t step) { return {137, "0", ToldStep{.number = step}, true}; }
Failure kill_without_step() { return {137, "0", std::nullopt, true}; }

TEST_CASE("the first restart is immediate, quick ones back off up to the limit, and a sound generation resets that") {
  FailingJob job;
  const std::vector<Duration> pauses{0ms, 250ms, 500ms, 1s, 2s, 4s, 8s, 10s};
  for (const Duration pause : pauses) CHECK(job.fail(error_without_step()).pause == pause);
  for (int more = 0; more < 100; ++more) REQUIRE(job.fail(error_without_step()).pause == 10s);
  CHECK(job.restarts_at_once(error_without_step(), 10s));
  CHECK(job.fail(error_without_step()).pause == 250ms);
  job.policy.longest_pause = 0s;
  CHECK(job.restarts_at_once(error_without_step()));
}

TEST_CASE("a job that gets further each time is neither slowed nor ended") {
  FailingJob job;
  for (int step = 0; step < 1000; ++step) REQUIRE(job.restarts_at_once(error_at(step), 10ms));
  const Failure in_a_later_epoch{1, "ValueError", ToldStep{.has_started_over = true, .number = 999}};
  for (int epoch = 0; epoch < 10; ++epoch) REQUIRE(job.restarts_at_once(in_a_later_epoch));
}

TEST_CASE("kills that come every second slow no job, even one that tells no step or is killed as it starts") {
  FailingJob job;
  for (int fault = 0; fault < 1000; ++fault)
    REQUIRE(job.restarts_at_once(fault % 5 == 4 ? kill_at(fault) : kill_without_step()));
  CHECK(job.fail(kill_without_step(), 10ms).pause == 250ms);
  CHECK(job.restarts_at_once(kill_at(1000), 10ms));
}

TEST_CASE("the same failure at the same step ends the job, after a pause that outlasts a short outage") {
  FailingJob job;
  CHECK(job.restarts_at_once(error_at(7)));
  Failure again = error_at(7);
  SECTION("after the steps before it") {}
  SECTION("from just before it") { again = error_without_step(); }
  CHECK(job.fail(again).pause == 5s);
  CHECK_THAT(job.fail(again).refusal, ContainsSubstring("the same failure came 3 times in a row at step 7"));
}

TEST_CASE("so does a kill that always comes at one step") {
  FailingJob job;
  job.fail(kill_at(7));
  job.fail(kill_at(7));
  CHECK_FALSE(job.fail(kill_at(7)).refusal.empty());
}

TEST_CASE("another step, error or code starts the count again, and so does no limit") {
  FailingJob job;
  job.fail(error_at(7));
  job.fail(error_at(7));
  Failure next = error_at(7);
  SECTION("step") { next = error_at(6); }
  SECTION("error") { next.likeness = "OSError"; }
  SECTION("code") { next.code = 2; }
  SECTION("no limit") { job.policy.same_failure_limit = 0; }
  CHECK(job.fail(next).refusal.empty());
  CHECK(job.fail(next).refusal.empty());
}

TEST_CASE("a fatal code is never retried") {
  FailingJob job{.policy = {.fatal_codes = {2, 137}}};
  CHECK(job.restarts_at_once(error_at(1)));
  CHECK_THAT(job.fail(kill_at(2)).refusal, ContainsSubstring("--fatal-exit-codes has 137"));
}

}  // namespace
}  // namespace idistrun::membership
