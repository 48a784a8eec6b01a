// What is made of SLURM's variables, and of the files that name hosts and variables.
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "launcher/job/env_file.hpp"
#include "launcher/job/horovod.hpp"
#include "tests/unit/plan_job.hpp"

using namespace idistrun::job;
using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::StartsWith;
using idist::slurm::expand_host_list;

namespace {

// The same ASCII text as other editors save it.
Words savings_of(const std::string& text) {
  std::string dos, mac, little = "\xff\xfe", big = "\xfe\xff";
  for (const char c : text) {
    dos += c == '\n' ? "\r\n" : std::string(1, c);
    mac += c == '\n' ? '\r' : c;
  }
  for (const char c : dos) {
    little += {c, '\0'};
    big += {'\0', c};
  }
  return {text, text.substr(0, text.size() - 1), dos, mac, "\xef\xbb\xbf" + dos, little, big, little.substr(2)};
}

Environment step_on(const std::string& hosts, const Environment& more = {}) {
  Environment variables{{"SLURM_JOB_ID", "7"}, {"SLURM_STEP_ID", "0"}, {"SLURM_STEP_NODELIST", hosts}};
  for (const auto& [name, value] : more) variables[name] = value;
  return variables;
}

}  // namespace

TEST_CASE("host lists keep their order and their zeros") {
  CHECK(expand_host_list("a,b[001,003],c") == Words{"a", "b001", "b003", "c"});
  CHECK(expand_host_list("n[098-101]") == Words{"n098", "n099", "n100", "n101"});
  CHECK(expand_host_list("r[1-2]n[9-10]") == Words{"r1n9", "r1n10", "r2n9", "r2n10"});
  for (const char* wrong : {"n[1", "n1]", "n[]", "n[2-1]", "n[a]", "n[1,]", "n[[1]]", "n[0-65536]", "n[1-999]m[1-999]",
                            "n[0-18446744073709551615]"}) {
    CHECK(expand_host_list(wrong).empty());
  }
}

TEST_CASE("a step places the node, and a batch script or a terminal's step does not") {
  const RendezvousSpec nodes = plan("a.py", step_on("g[08-10]", {{"SLURM_NODEID", "2"}})).rendezvous;
  CHECK(std::tuple(nodes.max_nodes, nodes.node_rank, nodes.host) == std::tuple(3, 2, "g08"));
  CHECK(nodes.port != plan("a.py", step_on("g[08-10]", {{"SLURM_STEP_ID", "1"}})).rendezvous.port);
  CHECK(plan("a.py", step_on("g[1-2]", {{"MASTER_PORT", "9"}})).rendezvous.port == 9);
  CHECK(plan("a.py", step_on("g[1-2]", {{"MASTER_ADDR", "localhost"}})).rendezvous.host == "g1");
  const Environment one_of_two = step_on("g2", {{"MASTER_ADDR", "g1"}, {"SLURM_JOB_NUM_NODES", "2"}});
  CHECK(plan("--nnodes 2 a.py", one_of_two).rendezvous.host == "g1");
  CHECK_THROWS_WITH(plan("-x K=hidden a.py", step_on("g1", {{"SLURM_STEP_NUM_TASKS", "2"}})),
                    ContainsSubstring("--env=K a.py"));
  CHECK(plan("a.py", step_on("g[1-2]", {{"SLURM_PTY_PORT", "9"}})).rendezvous.max_nodes == 1);
  CHECK(plan("a.py", step_on("g[1-2]", {{"SLURM_STEP_ID", "4294967290"}})).rendezvous.max_nodes == 1);
  CHECK_THROWS_WITH(plan("a.py", step_on("g[1-")), ContainsSubstring("SLURM_STEP_NODELIST"));
  CHECK_THROWS_WITH(plan("a.py", step_on("g[1-2]", {{"SLURM_NODEID", "2"}})), ContainsSubstring("SLURM_NODEID"));

  const Environment script{{"SLURM_JOB_ID", "7"}, {"SLURM_JOB_NUM_NODES", "4"}, {"SLURM_PROCID", "0"}};
  CHECK(plan("a.py", script).rendezvous.max_nodes == 1);
  CHECK_THAT(plan("a.py", script).notices.at(0), ContainsSubstring("give --nnodes 4"));
  CHECK_THAT(plan("--nnodes 2 --master-addr n1 a.py", script).notices.at(0), ContainsSubstring("put srun in front"));
  CHECK(plan("--nnodes 1 a.py", script).notices.empty());
  CHECK(plan("--nnodes 2 --node-rank 1 a.py", script).rendezvous.node_rank == 1);
  CHECK(plan<FrontSpec>("--nnodes 3 a.py", script).node_count == 3);
}

TEST_CASE("a host file means the same however it is saved") {
  const std::vector<Host> meant{{"a", "", 4},       {"b", "", 2},  {"c", "", 2},  {"d", "me", {}},
                                {"fd00::1", "", 4}, {"e1", "", 3}, {"e2", "", 3}, {"f", "", 8}};
  for (const std::string& bytes : savings_of("# ours\n\na:4\n  b\tslots = 2 max_slots=4 # new\nc\nme@d\nC\n"
                                             "[fd00::1]:4\ne[1-2] slots=3\nf 8\n")) {
    CHECK(parse_host_file(bytes, "F") == meant);
  }
  for (const char* wrong : {"b:0", "b:22222", "b:x", "b slots=", "b:2 slots=2", "slots=2", "b gpus=2", "-b", "b;c",
                            "me@a", "fd00::1:4", "b[1-", "10.0.0.2 b slots=4"}) {
    for (const std::string& bytes : savings_of(std::string("a\n\n") + wrong + "\n")) {
      CHECK_THROWS_WITH(parse_host_file(bytes, "F"), StartsWith("F:3:"));
    }
  }
  CHECK_THROWS_WITH(parse_host_file("# none\n", "F"), ContainsSubstring("names no host"));
}

TEST_CASE("an env file means the same however it is saved, and no message shows a value") {
  const Environment meant{{"A", "x y"}, {"B", "$k #"}, {"C", "q\"$r"}, {"D", ""}, {"E", "a#b=c"}, {"KEPT", "k"}};
  for (const std::string& bytes :
       savings_of("# ours\nA=old\nexport A = x y # why\nB='$k #'\n\tC=\"q\\\"\\$r\"\nD=\nE=a#b=c\nKEPT\n")) {
    CHECK(parse_env_file(bytes, "F", {{"KEPT", "k"}, {"OTHER", "o"}}) == meant);
  }
  for (const char* wrong : {"B=hidden$X", "B=\"hidden${X}\"", "B='hidden", "B='a'hidden", "B=~/hidden", "B=`hidden`",
                            "1=hidden", "hidden"}) {
    CHECK_THROWS_WITH(parse_env_file(std::string("A=1\n") + wrong, "F", {}),
                      StartsWith("F:2:") && !ContainsSubstring("hidden"));
  }
}

TEST_CASE("config files mean the same however they are saved") {
  for (const std::string& bytes : savings_of("# ours\nnproc-per-node = 3\nrole = 'a b'\n")) {
    const JobSpec spec = plan("--config F a.py", {}, bytes);
    CHECK(std::pair(spec.workers, spec.role) == std::pair<int, std::string>(3, "a b"));
  }
  const Environment meant{{"HOROVOD_FUSION_THRESHOLD", "2097152"}, {"HOROVOD_STALL_CHECK_DISABLE", "1"}};
  for (const std::string& bytes : savings_of("params:\n  fusion_threshold_mb: 2 # why\nautotune:\n  log_file: unused\n"
                                             "stall_check: {enabled: false}\n")) {
    CHECK(horovod_tuning(parse_horovod_config(bytes, "F")) == meant);
  }
  for (const char* wrong : {"  cycle_time: 1", "  cache_capacity: 2", "  cycle_time_ms: [1]", "\tcycle_time_ms: 1"}) {
    CHECK_THROWS_WITH(parse_horovod_config(std::string("params:\n  cache_capacity: 1\n") + wrong, "F"),
                      ContainsSubstring("F:3:"));
  }
}

TEST_CASE("-np fills the slots in order, or spreads over hosts that state none") {
  const auto shares = [](const std::string& options) {
    std::string text;
    for (const auto& node : plan<FrontSpec>(options + " a.py").nodes) {
      text += node.host.name + std::to_string(node.host.slots.value_or(0));
    }
    return text;
  };
  CHECK(shares("-np 5 -H a:4,b:4,c:4") == "a4b1");
  CHECK(shares("-np 5 -H a,b,c") == "a2b2c1");
  CHECK_THROWS_WITH(shares("-H a:2, b:2"), ContainsSubstring("no blanks"));
  CHECK(shares("--host a:2 -H b") == "a2b1");
  CHECK(shares("--nnodes 2 --nproc-per-node 3 -H a,b,c") == "a3b3");
  CHECK(shares("--nproc-per-node gpu -H a:2,b:2") == "a0b0");
  CHECK_THROWS_WITH(shares("-np 5 -H a:2,b:2"), ContainsSubstring("only 4 slots"));
  CHECK_THROWS_WITH(shares("--nproc-per-node 3 -H a:4,b:2"), ContainsSubstring("b has only 2 slots"));
  CHECK(plan("-np 2 -H localhost:4 a.py").workers == 2);
}
