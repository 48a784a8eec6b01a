#include "launcher/diagnosis/hang.hpp"

#include <catch2/catch_test_macros.hpp>
#include <nlohmann/json.hpp>

#include "launcher/diagnosis/stacks.hpp"
#include "launcher/diagnosis/status.hpp"

namespace idistrun::diagnosis {
namespace {

// Two ranks to a node. All have made 117 calls, and nothing for 130 s.
Snapshot quiet_job(int size) {
  Snapshot job;
  for (int rank = 0; rank < size; ++rank) {
    job.push_back({.rank = rank,
                   .node = rank / 2,
                   .host = "n" + std::to_string(rank / 2),
                   .pid = 100 + rank,
                   .condition = Condition::running,
                   .inspected = true,
                   .answered = true,
                   .has_current_stack = true,
                   .said = {.joined = true, .groups = {{"0", 0, size, 117}}},
                   .idle = 130,
                   .waited = 130,
                   .unblocked = 1000});
  }
  return job;
}

void enter_next(Snapshot& job, const std::vector<int>& ranks, const std::string& operation = "all_reduce") {
  for (const int rank : ranks) {
    GroupProgress& group = job[rank].said.groups.back();
    job[rank].said.wait = {operation, "float32[4]", group.id(), ++group.entered};
  }
}

void add_subgroup(Snapshot& job, const std::vector<int>& ranks) {
  for (const int rank : ranks) job[rank].said.groups.push_back({"1", ranks[0], static_cast<int>(ranks.size())});
}

}  // namespace

TEST_CASE("a hang names the absent rank, the call and the user's own frame") {
  Snapshot job = quiet_job(4);
  enter_next(job, {0, 1, 3});
  job[2].said.stack = {{"get", "/usr/lib/python3.11/queue.py", 5}, {"load_batch", "/home/data.py", 88}};
  const Hang hang = find_hang(job, 120).value();
  CHECK(hang.report.text ==
        "hang: rank 2 on n1 has not entered all_reduce #118 (float32[4]); ranks 0-1,3 have waited 130 s\n"
        "    rank 2 is in load_batch (data.py:88)");
  CHECK(hang.failure.value().rank == 2);
  CHECK_FALSE(find_hang(job, 131));
  job[2].idle = 3;
  CHECK_FALSE(find_hang(job, 120));
}

TEST_CASE("a second initialisation waits for the ranks that are still in the first world") {
  Snapshot job = quiet_job(2);
  job[0].said = {.wait = {.operation = "init_process_group", .joining = true}};
  CHECK(find_hang(job, 120).value().report.text.starts_with(
      "hang: rank 1 on n0 has not called init_process_group again"));
  job[1].idle = 3;
  CHECK_FALSE(find_hang(job, 120));
}

TEST_CASE("ranks that wait for nobody are no hang") { CHECK_FALSE(find_hang(quiet_job(4), 120)); }

TEST_CASE("ranks that all rest are a hang, and one that works or is silent prevents that") {
  Snapshot job = quiet_job(3);
  for (RankState& state : job) state.resting = 130, state.said.stack = {{"step", "train.py", 5}};
  job[2].said.stack = {{"read", "data.py", 8}};
  CHECK(find_hang(job, 120).value().failure.value().rank == 2);
  job[1].resting = 3;
  CHECK_FALSE(find_hang(job, 120));
  job[1] = {.rank = 1};
  CHECK_FALSE(find_hang(job, 120));
}

TEST_CASE("a finished rank fails the job only if a call can never end without it") {
  Snapshot job = quiet_job(3);
  enter_next(job, {0});
  job[2] = {.rank = 2, .condition = Condition::exited, .has_finished = true};
  CHECK_FALSE(find_desertion(job, 5));
  enter_next(job, {1});
  CHECK(find_desertion(job, 5).value().failure.value().rank == 2);
  job[0].said.runs_ahead = true;
  CHECK_FALSE(find_desertion(job, 5));

  // It may have had its part of a long broadcast already.
  job[0].said.runs_ahead = false;
  job[0].said.wait.operation = job[1].said.wait.operation = "broadcast";
  CHECK_FALSE(find_desertion(job, 5));
  job[0].said.wait.operation = job[1].said.wait.operation = "all_reduce";

  // The others save, after a last call that all have left to their GPUs.
  job[0].said.wait.queued = job[1].said.wait.queued = true;
  job[2].said.groups = job[0].said.groups;
  CHECK_FALSE((find_desertion(job, 5) || find_hang(job, 120)));
}

TEST_CASE("a finished rank is not blamed while another is missing") {
  Snapshot job = quiet_job(3);
  enter_next(job, {0}, "gather");
  job[1] = {.rank = 1, .condition = Condition::exited, .idle = 130, .unblocked = 130, .has_finished = true};
  CHECK(find_hang(job, 120).value().suspects == std::vector{2});
  job[2].idle = 3;
  CHECK_FALSE(find_hang(job, 120));
}

TEST_CASE("stages that wait for unknown peers are held up by the one that does not wait") {
  Snapshot job = quiet_job(3);
  job[0].said.wait = {.operation = "send", .anyone = true};
  job[2].said.wait = {.operation = "Work.wait", .anyone = true};
  CHECK(find_hang(job, 120).value().suspects == std::vector{1});
}

TEST_CASE("of two ranks in different calls, the one in the unusual call has strayed") {
  Snapshot job = quiet_job(2);
  enter_next(job, {0}, "barrier");
  enter_next(job, {1});
  job[1].said.repeats = 100;
  CHECK(find_hang(job, 120).value().failure.value().rank == 0);
}

TEST_CASE("a chain of waits is followed to its end") {
  Snapshot job = quiet_job(4);
  enter_next(job, {0, 1});
  add_subgroup(job, {2, 3});
  enter_next(job, {2});
  const Hang hang = find_hang(job, 120).value();
  CHECK(hang.report.text.starts_with("hang: rank 3 on n1 has not entered all_reduce #118"));
  CHECK(hang.report.text.ends_with("rank 2 waits in all_reduce #1 (float32[4]) of group 1 for rank 3"));
  job[3].idle = 3;
  CHECK_FALSE(find_hang(job, 120));
}

TEST_CASE("a subgroup does not wait for outsiders") {
  Snapshot job = quiet_job(4);
  add_subgroup(job, {1, 3});
  enter_next(job, {1});
  CHECK(find_hang(job, 120).value().suspects == std::vector{3});
}

TEST_CASE("ranks in different calls are blamed by the minority") {
  Snapshot job = quiet_job(3);
  enter_next(job, {0, 2});
  enter_next(job, {1}, "broadcast");
  const Hang hang = find_hang(job, 120).value();
  CHECK(hang.report.text.starts_with(
      "hang: rank 1 on n0 is in broadcast #118 (float32[4]), but ranks 0,2 are in all_reduce"));
  CHECK(hang.failure.value().rank == 1);
}

TEST_CASE("messages can wait in a circle, and one from anybody needs just one live sender") {
  Snapshot job = quiet_job(3);
  job[0].said.wait = {.operation = "recv", .group = "0@0"};
  job[1].idle = 3;
  CHECK_FALSE(find_hang(job, 120));
  job[0].said.wait = {.operation = "recv", .peers = {2}};
  job[2].said.wait = {.operation = "recv", .peers = {0}};
  CHECK(find_hang(job, 120).value().report.text.find("rank 2 waits in recv for rank 0") != std::string::npos);
}

TEST_CASE("a call that all have entered is held up by a stopped rank, or else by the network") {
  Snapshot job = quiet_job(3);
  enter_next(job, {0, 1, 2});
  CHECK(find_hang(job, 120).value().report.text.find("look at the network") != std::string::npos);
  job[1].condition = Condition::stopped;
  CHECK(find_hang(job, 120).value().report.text.starts_with("hang: rank 1 on n0 has not finished all_reduce #118"));
}

TEST_CASE("a call that was left to a GPU counts only while a member is absent") {
  Snapshot job = quiet_job(2);
  enter_next(job, {0, 1});
  for (RankState& state : job) state.said.wait.queued = true;
  CHECK_FALSE(find_hang(job, 120));
  enter_next(job, {0});
  job[0].said.wait.queued = true;
  CHECK(find_hang(job, 120).value().suspects == std::vector{1});
}

TEST_CASE("a slow reader and a silent node are reported, and fail nobody") {
  Snapshot job = quiet_job(3);
  enter_next(job, {0, 1});
  job[2].condition = Condition::blocked_on_output;
  job[2].unblocked = 0;
  CHECK_FALSE(find_hang(job, 120).value().failure);
  job[2] = {.rank = 2, .node = 1};
  const Hang hang = find_hang(job, 120).value();
  CHECK(hang.report.text.ends_with("rank 2 is on node 1, which does not answer"));
  CHECK_FALSE(hang.failure);
}

TEST_CASE("the rank that is always a little late outweighs one late start") {
  Snapshot job = quiet_job(3);
  for (RankState& state : job) {
    for (int call = 0; call < 10; ++call) {
      const int delay = state.rank == 2 ? 20'000 : state.rank == 0 && call == 0 ? 900'000 : 0;
      state.said.groups[0].arrivals.push_back(call * 1'000'000 + delay);
    }
  }
  const nlohmann::json status = status_json(job);
  CHECK(status["most_awaited"] == 2);
  CHECK(status["ranks"][2]["times_late"] == 9);
  CHECK(status_json(quiet_job(3))["most_awaited"].is_null());
}

TEST_CASE("native names lose their types") {
  CHECK(bare_name("(anonymous namespace)::load_batch()") == "load_batch");
  CHECK(bare_name("void std::this_thread::sleep_for<long, std::ratio<1l, 1l> >(int const&)") ==
        "std::this_thread::sleep_for");
  CHECK(bare_name("Data::next[abi:cxx11](int) const [clone .cold]") == "Data::next");
  CHECK(bare_name("main::{lambda(int)#1}::operator()(int) const") == "main::{lambda#1}::operator()");
}

}  // namespace idistrun::diagnosis
