#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <csignal>

#include "launcher/diagnosis/verdict.hpp"
#include "rendezvous/protocol/codec.hpp"

using namespace idistrun::diagnosis;
using namespace idistrun::membership;
using Lines = std::vector<std::string>;

namespace {

std::string traceback(const std::string& error) {
  return "[rank1]: Traceback (most recent call last):\n[rank1]:   File \"train.py\", line 9, in step\n"
         "[rank1]:     go()\n[rank1]:     ~~^^\n[rank1]: " +
         error + "\n";
}

const std::string closed = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:5";
const std::string timed_out = "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 5000ms";

Observation exited(int rank, int code, const std::string& stderr_tail = "") {
  return {.rank = rank, .pid = 100 + rank, .exit_code = code, .at_exit = {.stderr_tail = stderr_tail}};
}

Observation raised(int rank, const std::string& text, double seconds) {
  const UncaughtException exception{.origin = {text}, .microseconds = 1 + static_cast<std::int64_t>(seconds * 1e6)};
  return {.rank = rank, .exit_code = 1, .at_exit = {.told = {exception}}};
}

Observation stopped(int rank, double idle, double waited) {
  const RankState state{
      .condition = Condition::running, .inspected = true, .answered = true, .idle = idle, .waited = waited};
  return {.rank = rank, .signal = SIGTERM, .stop_signal = SIGTERM, .at_stop = {.told = {.state = state}}};
}

// One worker on each node, with its evidence taken through the wire's format.
Ending case_of(const std::vector<Observation>& workers) {
  Ending facts;
  for (const Observation& worker : workers) {
    Evidence evidence{.host = "n" + std::to_string(worker.rank)};
    evidence.add(examine(worker));
    if (const auto absence = absence_of(worker)) evidence.add(*absence);
    facts.evidence.push_back(std::get<Done>(decode(encode(Done{.evidence = evidence}))).evidence);
  }
  return facts;
}

int blamed(const std::vector<Observation>& workers) { return decide(case_of(workers)).finish.reason.rank; }

}  // namespace

TEST_CASE("failures are alike whichever rank has them and whatever their numbers, but kills only on one rank") {
  const auto failure = [](const Observation& seen) { return decide(case_of({seen})).failure; };
  const std::string nan = failure(exited(0, 1, traceback("ValueError: loss is nan after 3.5 s at 0x7f"))).likeness;
  CHECK(failure(exited(1, 1, traceback("ValueError: loss is nan after 12 s at 0x80"))).likeness == nan);
  CHECK(failure(exited(0, 1, traceback("OSError: no space left"))).likeness != nan);
  CHECK(failure({.rank = 0, .signal = SIGKILL}).likeness != failure({.rank = 1, .signal = SIGKILL}).likeness);
  CHECK(failure({.signal = SIGKILL}).is_kill);
  CHECK_FALSE(failure({.signal = SIGKILL, .out_of_memory = true}).is_kill);
}

TEST_CASE("a failure is at its rank's step, or else at the furthest that another has told") {
  Observation culprit = exited(1, 3), other = stopped(0, 0, 0);
  other.at_exit.told.step = {.number = 8};
  CHECK(decide(case_of({other, culprit})).failure.step == ToldStep{.number = 8});
  culprit.at_exit.told.step = {.number = 7};
  CHECK(decide(case_of({other, culprit})).failure.step == ToldStep{.number = 7});
}

TEST_CASE("the culprit is found in whatever order the exits arrive") {
  std::vector<Observation> workers{exited(0, 1, traceback(closed)),
                                   exited(1, 3, traceback("ValueError: nan")),
                                   {.rank = 2, .signal = SIGTERM, .stop_signal = SIGTERM},
                                   {.rank = 3, .exit_code = 9, .stop_signal = SIGTERM},
                                   {.rank = 4, .signal = SIGABRT, .at_exit = {.stderr_tail = "what(): " + closed}}};
  do {
    const Ruling verdict = decide(case_of(workers));
    REQUIRE(verdict.finish.code == 3);
    REQUIRE(verdict.finish.text ==
            "root cause: rank 1 on n1 (pid 101) exited with code 3\n"
            "      File \"train.py\", line 9, in step\n        go()\n    ValueError: nan\n"
            "ranks 0,2-4 then lost their connection or were stopped");
  } while (std::ranges::next_permutation(workers, {}, &Observation::rank).found);
}

TEST_CASE("a lost node outranks a crash, and a crash an error that may be its echo") {
  Ending facts = case_of({exited(0, 1, "MPI says no"), {.rank = 1, .signal = SIGSEGV}});
  CHECK(decide(facts).finish.code == 139);
  CHECK(decide(facts).finish.text.ends_with("\nrank 0 also failed"));
  facts.lost.push_back({{"n7", 2, 2, 4}, {Disconnect::Kind::left}});
  CHECK(decide(facts).finish.text.starts_with("root cause: node 2 on n7 (ranks 2-5) was lost: it has left\n"));
  CHECK_FALSE(decide(facts).restart_reason);
}

TEST_CASE("code 75 after a signal is a stop on request, which a victim does not hide and a crash does") {
  const Observation paused{.rank = 0, .exit_code = 75, .notice = SIGUSR1};
  const Ruling verdict = decide(case_of({exited(1, 1, traceback(closed)), paused}));
  CHECK(verdict.finish.text ==
        "stopped on request: rank 0 exited with code 75 after SIGUSR1; start the job again to go on\n"
        "rank 1 ended otherwise, and may not have saved");
  const Ruling crash = decide(case_of({paused, exited(1, 3)}));
  CHECK(std::pair(verdict.finish.code, crash.finish.code) == std::pair(75, 3));
  CHECK_FALSE((verdict.restart_reason || crash.restart_reason));
}

TEST_CASE("code 75 with no signal, or after the stop that a failure began, prevents no restart") {
  CHECK(decide(case_of({exited(0, 75)})).restart_reason);
  // It heard of that stop from another rank, before its own launcher did.
  const Observation quick{.exit_code = 75,
                          .at_exit = {.error_file = R"({"message": "stopped on request, after SIGTERM"})"}};
  CHECK_FALSE(decide(case_of({quick})).restart_reason);
  CHECK(decide(case_of({quick, {.rank = 1, .exit_code = 75, .stop_signal = SIGTERM}})).restart_reason);
  const Ruling verdict =
      decide(case_of({{.rank = 0, .exit_code = 75, .stop_signal = SIGTERM}, exited(1, 1, traceback(closed))}));
  CHECK(verdict.finish.code == 1);
  CHECK(verdict.restart_reason);
}

TEST_CASE("when there are only victims, the cause is a rank that left, one that stayed away, or the network") {
  const Observation victim = exited(1, 1, traceback(closed)), waiter = exited(1, 1, traceback(timed_out));
  const Ruling verdict = decide(case_of({exited(0, 0), victim}));
  CHECK(std::pair(verdict.finish.reason.rank, verdict.finish.code) == std::pair(0, 1));
  CHECK(verdict.finish.text.starts_with("root cause: rank 0 on n0 exited with code 0 while other ranks still needed"));
  CHECK(blamed({exited(0, 0), victim, stopped(2, 60, 0)}) == 0);
  CHECK(blamed({exited(0, 0), waiter, stopped(2, 60, 0)}) == 2);
  CHECK(blamed({waiter, stopped(0, 60, 60), stopped(2, 60, 0)}) == 2);
  CHECK(blamed({waiter, stopped(2, 1, 0)}) == 1);
  CHECK(decide(case_of({victim, stopped(2, 60, 0)})).finish.text.find("look at the network") != std::string::npos);
}

TEST_CASE("of C++ ranks whose calls were left to GPUs, one that has made fewer kept the watchdog waiting") {
  Observation aborted{.rank = 0, .signal = SIGABRT, .at_exit = {.told = {.state = {.waited = 600}}}};
  Observation other = stopped(1, 600, 600);
  other.at_stop.told.state.said = aborted.at_exit.told.state.said = {.collectives = 9, .wait = {.queued = true}};
  CHECK(blamed({aborted, other}) == 0);
  other.at_stop.told.state.said.collectives = 8;
  CHECK(blamed({aborted, other}) == 1);
  aborted.at_exit.stderr_tail = "watchdog thread terminated with exception: CUDA error: uncorrectable ECC error\n";
  CHECK(blamed({aborted, other}) == 0);
}

TEST_CASE("an exception counts from when it was raised, and not from the exit") {
  Observation slow = raised(1, "ValueError: nan", 0);
  slow = {.rank = 1, .signal = SIGTERM, .stop_signal = SIGTERM, .at_exit = slow.at_exit, .at_stop = slow.at_exit};
  CHECK(blamed({raised(0, "Exception: an echo in unknown words", 0.5), slow}) == 1);
  Observation waiter = raised(0, "RuntimeError: words of a later release", 0);
  waiter.at_exit.told.exception.value().was_waiting = true;
  CHECK(blamed({waiter, raised(1, "ValueError: nan", 3)}) == 1);
}

TEST_CASE("an exception that was being handled when the peer was lost counts only if nothing else explains that") {
  Observation handling = raised(1, "StopIteration", 0);
  handling.at_exit.told.exception.value().last = {closed};
  CHECK(blamed({exited(0, 0), handling}) == 0);
  CHECK(blamed({handling, raised(2, "ValueError: nan", 1)}) == 2);
  CHECK(blamed({exited(0, 1, traceback(closed)), handling}) == 1);
}

TEST_CASE("when all raise at once, the culprit is the rank that they name, or the one that differs") {
  CHECK(blamed({raised(0, "E: Rank 0 has 4, rank 2 has 2", 0), raised(1, "E: Rank 1 has 4, rank 2 has 2", 0),
                raised(2, "E: Rank 2 has 2, rank 0 has 4", 0.1)}) == 2);
  CHECK(blamed({raised(0, "E: rank 1 failed", 0), raised(1, "E: rank 1 failed", 0.1)}) == 1);
  CHECK(blamed({raised(0, "E: a peer failed", 0), raised(1, "E: a peer failed", 0), raised(2, "E: nan", 0.1)}) == 2);
  CHECK(blamed({raised(0, "E: no data", 0), raised(1, "E: no data", 0.1), raised(2, "E: much later", 9)}) == 0);
}

TEST_CASE("without the hook, errors that Python ignores at exit are not taken for the exception") {
  const std::string noise =
      "Exception ignored in: <function Writer.__del__>\nTraceback (most recent call last):\n"
      "  File \"a.py\", line 1\nValueError: closed\n";
  CHECK(examine(exited(0, 1, traceback("KeyError: 1") + noise)).lines.back() == "KeyError: 1");
}

TEST_CASE("after the user's signal, a victim's error does not hide it") {
  Observation victim = exited(0, 1, traceback(closed));
  victim.stop_signal = SIGINT;
  Ending facts = case_of({victim, {.rank = 1, .signal = SIGINT, .stop_signal = SIGINT}});
  facts.interruption = {{SIGINT}, "n0"};
  CHECK(decide(facts).finish.code == 130);
}

TEST_CASE("the first exception of a chain is the cause") {
  const std::string link = "\nDuring handling of the above exception, another exception occurred:\n\n";
  const LastWords words = read_output(traceback("ValueError: nan") + link + traceback(closed), true);
  CHECK_FALSE(words.is_communication);
  CHECK(words.lines.at(2) == "ValueError: nan");
  CHECK(read_output(traceback(closed) + link + traceback("KeyError: 1"), true).is_communication);
}

TEST_CASE("a handled traceback neither hides the real error nor draws the blame") {
  const std::string handled = "Traceback (most recent call last):\n  File \"a.py\", line 1\nImportError: apex\n";
  std::string tail = handled;
  for (int step = 0; step < 50; ++step) tail += "step " + std::to_string(step) + "\n";
  CHECK(examine(exited(0, 1, tail + "fatal: nan\n")).lines.back() == "fatal: nan");
  CHECK(examine(exited(0, 3, tail)).lines.front() == "step 40");

  const auto when_stopped = [](const LeftBehind& left) {
    return examine({.signal = SIGTERM, .stop_signal = SIGTERM, .at_stop = left}).cause;
  };
  CHECK(when_stopped({.stderr_tail = handled + "falling back\n", .recent = true}) == Cause::ended_by_stop);
  CHECK(when_stopped({.stderr_tail = handled, .recent = false}) == Cause::ended_by_stop);
  CHECK(when_stopped({.stderr_tail = traceback("KeyError: 1") + "a warning\n"}) == Cause::error_before_stop);
}

TEST_CASE("a long exception keeps its headline and the user's own frame") {
  std::string tail = "Traceback (most recent call last):\n  File \"train.py\", line 7\n    load()\n";
  for (int depth = 0; depth < 5; ++depth) tail += "  File \"/env/lib/python3.13/torch.py\", line 1\n    inner()\n";
  tail += "RuntimeError: cannot load\n";
  for (int key = 0; key < 40; ++key) tail += "\tsize mismatch\n";
  const Lines lines = examine(exited(0, 1, tail)).lines;
  CHECK(lines.at(0) == "  File \"train.py\", line 7");
  CHECK(lines.at(4) == "RuntimeError: cannot load");
  CHECK(std::ranges::count(lines, "...") == 1);
}

TEST_CASE("a failed download is the worker's own error, in whatever words") {
  const auto cause = [](const std::string& error) { return examine(exited(0, 1, traceback(error))).cause; };
  CHECK(cause("ConnectionResetError: [Errno 104] Connection reset by peer") == Cause::own_error);
  CHECK(cause("RuntimeError: [gloo/transport/tcp/pair.cc:1] Read error: Connection reset by peer") ==
        Cause::communication);
}

TEST_CASE("bars, colours and LibTorch's frames are left out of a report") {
  CHECK(read_output("\r1%\r2%\r\n\x1b[1;31mboom\x1b[0m\nframe #0: c10::Error\n\n", false).lines == Lines{"2%", "boom"});
}

TEST_CASE("error files are read in each of their forms") {
  CHECK(parse_record(R"({"message": "plain", "timestamp": 5})")->message == "plain");
  CHECK(parse_record(R"({"message": {"message": "nested", "extraInfo": {"timestamp": "5"}}})")->timestamp == "5");
  CHECK(read_record(*parse_record(R"({"message": "gone", "idist": {"communication": true}})")).is_communication);
  for (const char* broken : {"", "[]", R"({"message": {"message": "cut)", R"({"message": [1]})"}) {
    CHECK_FALSE(parse_record(broken));
  }
}

TEST_CASE("a verdict names its cause in fields as well") {
  const Reason crash = decide(case_of({exited(0, 0), {.rank = 1, .signal = SIGSEGV}})).finish.reason;
  CHECK(crash == Reason{.kind = Reason::Kind::worker_failed, .host = "n1", .rank = 1, .signal = SIGSEGV});
  Ending facts = case_of({{.signal = SIGTERM, .stop_signal = SIGTERM}});
  facts.interruption = {{.signal = SIGTERM, .time_limit = true}, "n0"};
  CHECK(decide(facts).finish.reason == Reason{Reason::Kind::time_limit, "n0"});
}
