#include "launcher/remote/fleet.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "launcher/remote/outcome.hpp"
#include "tests/unit/plan_job.hpp"

namespace {

using namespace std::chrono_literals;
using Catch::Matchers::ContainsSubstring;
using idistrun::control::NodeReport;
using idistrun::remote::Fleet;

// Plays the remote launcher, with hosts that do as the test says.
struct FleetRun {
  explicit FleetRun(const std::string& options) : spec(planned<idistrun::job::RemoteSpec>(options + " a.py")) {}

  // What the fleet does, in words.
  std::string after(std::chrono::seconds time = 0s) {
    std::string text;
    for (const Fleet::Action& action : fleet.advance(now += time)) {
      if (const auto* call = std::get_if<Fleet::Connect>(&action)) {
        names[call->process] = call->node.host.name;
        processes[call->node.host.name] = call->process;
        text += " call:" + call->node.host.name;
      } else if (const auto* request = std::get_if<Fleet::SendRequest>(&action)) {
        const std::string& name = names[request->process];
        nodes[name] = idistrun::plan::plan_job(request->request, imagined_machine());
        text += " request:" + name;
      } else if (const auto* dismiss = std::get_if<Fleet::Dismiss>(&action)) {
        text += " dismiss:" + names[dismiss->process];
      } else if (const auto* drop = std::get_if<Fleet::Drop>(&action)) {
        text += " drop:" + names[drop->process];
      } else if (std::holds_alternative<Fleet::Fail>(action)) {
        text += " fail";
      }
    }
    return text.empty() ? text : text.substr(1);
  }

  void list(const std::string& output) { fleet.list(spec.discovery->read(output)); }
  void ready(const Words& hosts) {
    for (const std::string& host : hosts) fleet.ready(processes.at(host), {host});
  }
  void run(const Words& hosts) {
    for (const std::string& host : hosts) {
      fleet.hear(processes.at(host), {NodeReport::Kind::joined, 0, nodes.at(host).workers}, now);
      fleet.hear(processes.at(host), {NodeReport::Kind::started}, now);
    }
  }
  void lose(const std::string& host) { fleet.ended(processes.at(host), 255, "", now); }

  idistrun::job::RemoteSpec spec;
  Fleet::Time now;
  Fleet fleet{spec, now};
  std::map<int, std::string> names;
  std::map<std::string, int> processes;
  std::map<std::string, idistrun::job::JobSpec> nodes;
};

}  // namespace

TEST_CASE("an elastic job starts without a slow host, and calls a lost one at growing intervals") {
  FleetRun job("--nnodes 2:3 -H a,b,c --blacklist-cooldown-range 10 25");
  CHECK(job.after() == "call:a call:b call:c");
  job.ready({"b", "c"});
  CHECK(job.after().empty());
  CHECK(job.after(3s) == "request:b request:c");
  CHECK((job.nodes["b"].rendezvous.is_host.value() && !job.nodes["c"].rendezvous.is_host.value()));
  job.run({"b", "c"});
  CHECK(job.after(60s) == "drop:a");
  for (const auto pause : {10s, 20s, 25s}) {
    job.lose("a");
    CHECK(job.after(pause - 1s).empty());
    CHECK(job.after(1s) == "call:a");
  }
  job.fleet.hear(job.processes["c"], {NodeReport::Kind::coordinates}, job.now);
  job.ready({"a"});
  CHECK(job.after() == "request:a");
  const auto& late = job.nodes["a"].rendezvous;
  CHECK(std::tuple(late.host, late.is_host, late.more_endpoints.at(0).first) == std::tuple("c", false, "b"));
  job.lose("b");
  CHECK_FALSE(job.fleet.is_exhausted());
  job.lose("c");
  CHECK(job.fleet.is_exhausted());
}

TEST_CASE("a list with too few live hosts fails at once, and a lost listener is replaced") {
  FleetRun job("--nnodes 2:3 -H a,b,c");
  job.after();
  job.ready({"a", "b", "c"});
  CHECK(job.after() == "request:a request:b request:c");
  job.lose("a");
  CHECK(job.after() == "drop:b drop:c");
  job.lose("b");
  job.lose("c");
  CHECK(job.after() == "call:b call:c");
  job.ready({"b"});
  SECTION("enough") {
    job.ready({"c"});
    CHECK(job.after() == "request:b request:c");
    CHECK(job.nodes["b"].rendezvous.is_host.value());
  }
  SECTION("too few") {
    job.lose("c");
    CHECK(job.after() == "fail");
  }
}

TEST_CASE("a host that leaves the list goes as soon as the job can spare it") {
  FleetRun job("-np 3 --min-np 2 --max-np 3 --slots-per-host 2 --reset-limit 5 --host-discovery-script list");
  job.list("a\na\n");
  CHECK(job.after() == "call:a");
  job.ready({"a"});
  CHECK(job.after(100s).empty());
  job.list("a\nb:4\n");
  job.after();
  job.ready({"b"});
  CHECK(job.after() == "request:a request:b");
  const auto& bounds = job.nodes["b"].rendezvous;
  CHECK(std::tuple(bounds.min_workers, bounds.first_workers, bounds.max_workers) == std::tuple(2, 3, 3));
  CHECK(std::tuple(job.nodes["a"].workers, job.nodes["b"].workers, bounds.max_regroupings) == std::tuple(2, 1, 5));
  job.run({"a", "b"});
  job.list("");
  CHECK(job.after(2s) == "dismiss:b");
  job.lose("b");
  job.list("c");
  CHECK(job.after() == "call:c");
  job.ready({"c"});
  CHECK(job.after() == "request:c");
  job.fleet.hear(job.processes["c"], {NodeReport::Kind::joined, 0, 2}, job.now);
  CHECK(job.after(2s) == "dismiss:a");
}

TEST_CASE("a remote launcher returns the job's verdict, and a leaver's only for want of that") {
  const auto remote = planned<idistrun::job::RemoteSpec>("--nnodes 1:2 -H a,b a.py");
  idistrun::remote::JobOutcome outcome(remote);
  outcome.hear({NodeReport::Kind::started, 0});
  outcome.hear({NodeReport::Kind::left, 0, 143, "left"});
  CHECK((outcome.result().code == 143 && !outcome.has_failed()));
  outcome.hear({NodeReport::Kind::verdict, 1, 0});
  CHECK(outcome.result().code == 0);
}

TEST_CASE("bounds that cannot be met are refused") {
  for (const auto& [options, error] : std::vector<std::pair<std::string, std::string>>{
           {"-np 3 --max-np 2 -H a:2,b:2", "at least -np and --min-np"},
           {"--min-np 5 -H a:2,b:2", "only 4 slots"},
           {"--nnodes 3:4 -H a,b", "only 2 hosts"},
           {"--nnodes 1:2 -np 2 -H a,b", "give --min-np too"},
           {"-H a --host-discovery-script list", "both name the hosts"},
           {"--host-discovery-script list.py", "chmod +x"},
           {"--min-np 1 -H a,b --blacklist-cooldown-range 9 3", "expected MIN MAX"}}) {
    CHECK_THROWS_WITH(planned<idistrun::job::RemoteSpec>(options + " a.py"), ContainsSubstring(error));
  }
  CHECK(planned("-np 2 --min-np 1 --max-np 3 -H localhost:4 a.py").workers == 3);
}
