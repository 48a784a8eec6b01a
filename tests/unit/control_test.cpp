// What passes between a remote launcher and its launchers.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <random>

#include "launcher/control/commands.hpp"
#include "launcher/control/frames.hpp"
#include "launcher/remote/outcome.hpp"
#include "tests/unit/plan_job.hpp"

using namespace idistrun;
using control::NodeReport;

TEST_CASE("a request arrives whole, and a cut one is never taken for it") {
  const auto remote =
      planned<job::RemoteSpec>("-H a:2,b:3 -x K=\xff --tee 3 a.py x", {{"V", "1\n2"}, {"SSH_TTY", "t"}});
  const std::string payload =
      control::encode(plan::request_for(remote, remote.nodes[1].host, {remote.id, 1, {"10.0.0.7", "a"}}));
  std::string stream;
  std::optional<control::Frame> frame;
  for (const char byte : encode(control::Frame{control::Frame::Kind::request, payload})) {
    REQUIRE_FALSE(frame);
    frame = control::take_frame(stream += byte);
  }
  const auto spec = plan::plan_job(control::decode_request(frame.value().payload), imagined_machine());
  CHECK(std::tuple(spec.workers, spec.rendezvous.node_rank, spec.rendezvous.secret) == std::tuple(3, 1, "secret"));
  CHECK(spec.rendezvous.more_hosts == Words{"a"});
  CHECK(spec.environment == cli::Environment{{"K", "\xff"}, {"PATH", "/bin"}, {"V", "1\n2"}});
  CHECK_THROWS_AS(control::decode_request(payload.substr(0, payload.size() - 1)), control::BadFrame);
  CHECK_THROWS_AS(control::frame_size("O\xff\xff\xff\xff"), control::BadFrame);
}

TEST_CASE("reports come out of the workers' output wherever it is cut") {
  const std::string mark = control::make_mark("mark");
  const std::vector<NodeReport> sent{{NodeReport::Kind::verdict, 3, 7, std::string(1000, '\n')},
                                     {NodeReport::Kind::started, 0}};
  const Words output{"no line end", "\x1emar\n\x1e\x1e", "end\n"};
  const std::string stream = output[0] + encode(sent[0], mark) + output[1] + encode(sent[1], mark) + output[2];
  for (unsigned seed = 0; seed < 100; ++seed) {
    std::mt19937 chance(seed);
    control::ReportFilter filter(mark);
    std::vector<NodeReport> reports;
    std::string plain;
    for (std::size_t at = 0, size = 0; at < stream.size(); at += size) {
      size = 1 + chance() % (1 + seed * seed);
      plain += filter.extract(stream.substr(at, size), reports);
    }
    CHECK(reports == sent);
    CHECK(plain == output[0] + output[1] + output[2]);
  }
}

TEST_CASE("a remote launcher says the job's messages once, and prefers a verdict to a lost connection") {
  const auto remote = planned<job::RemoteSpec>("-H a,b a.py");
  remote::JobOutcome outcome(remote);
  CHECK(outcome.hear({NodeReport::Kind::of_job, 0, 0, "restarting"}) == "restarting");
  CHECK_FALSE(outcome.hear({NodeReport::Kind::of_job, 1, 0, "restarting"}));
  outcome.hear({NodeReport::Kind::started, 0});
  CHECK(outcome.process_ended(1, 255));
  CHECK(outcome.result().code == 125);
  outcome.hear({NodeReport::Kind::verdict, 0, 7, "why"});
  CHECK_FALSE(outcome.process_ended(0, 7));
  CHECK(std::pair(outcome.result().code, outcome.result().text) == std::pair<int, std::string>(7, "why"));
}

TEST_CASE("a success counts only if every node's output has come") {
  const auto remote = planned<job::RemoteSpec>("-H a,b a.py");
  remote::JobOutcome outcome(remote);
  for (const int node : {0, 1}) {
    outcome.hear({NodeReport::Kind::started, node}, node);
    outcome.hear({NodeReport::Kind::verdict, node}, node);
  }
  outcome.process_ended(0, 0);
  CHECK(outcome.result().code == 0);
  SECTION("a node says what it lost") {
    outcome.hear({NodeReport::Kind::lost_output, 1, 125, "a full disk"}, 1);
    outcome.process_ended(1, 125);
    CHECK(outcome.result().text == "a full disk");
  }
  SECTION("a connection breaks after its verdict") { outcome.process_ended(1, 255); }
  CHECK(outcome.result().code == 125);
}

TEST_CASE("under srun, a success counts only if both streams of every node have ended") {
  const job::RemoteSpec srun;
  REQUIRE(srun.uses_srun());
  remote::JobOutcome outcome(srun);
  for (const auto kind : {NodeReport::Kind::started, NodeReport::Kind::verdict, NodeReport::Kind::stream_end})
    outcome.hear({kind});
  const bool has_both = GENERATE(true, false);
  if (has_both) outcome.hear({NodeReport::Kind::stream_end});
  outcome.process_ended(0, 0);
  CHECK(outcome.result().code == (has_both ? 0 : 125));
}

TEST_CASE("the script for ssh needs no quoting that csh or fish would read otherwise") {
  const std::string script = control::bootstrap_script({"/it's/here", "content", "idistrun 1", "Linux x86_64"});
  CHECK(script.find_first_of("'\\!\n") == std::string::npos);
}
