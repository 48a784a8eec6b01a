// What is made of SLURM's variables, and of the files that name hosts and variables.
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "launcher/config/config_file.hpp"
#include "launcher/config/env_file.hpp"
#include "launcher/config/text_file.hpp"
#include "tests/unit/plan_job.hpp"

using namespace idistrun::cli;
using namespace idistrun::config;
using namespace idistrun::job;
using namespace idistrun::plan;
using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::EndsWith;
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
  return {text, text.substr(0, text.size() - 1), dos, mac, "\xef\xbb\xbf" + dos, little, big};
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
  const RendezvousSpec nodes = planned("a.py", step_on("g[08-10]", {{"SLURM_NODEID", "2"}})).rendezvous;
  CHECK(std::tuple(nodes.max_nodes, nodes.node_rank, nodes.host) == std::tuple(3, 2, "g08"));
  CHECK(nodes.port != planned("a.py", step_on("g[08-10]", {{"SLURM_STEP_ID", "1"}})).rendezvous.port);
  CHECK(planned("a.py", step_on("g[1-2]", {{"MASTER_PORT", "9"}})).rendezvous.port == 9);
  CHECK(planned("a.py", step_on("g[1-2]", {{"MASTER_ADDR", "localhost"}})).rendezvous.host == "g1");
  const Environment one_of_two = step_on("g2", {{"MASTER_ADDR", "g1"}, {"SLURM_JOB_NUM_NODES", "2"}});
  CHECK(planned("--nnodes 2 a.py", one_of_two).rendezvous.host == "g1");
  CHECK_THROWS_WITH(planned("-x K=hidden a.py", step_on("g1", {{"SLURM_STEP_NUM_TASKS", "2"}})),
                    ContainsSubstring("--env=K a.py"));
  CHECK(planned("a.py", step_on("g[1-2]", {{"SLURM_PTY_PORT", "9"}})).rendezvous.max_nodes == 1);
  CHECK(planned("a.py", step_on("g[1-2]", {{"SLURM_STEP_ID", "4294967290"}})).rendezvous.max_nodes == 1);
  CHECK_THROWS_WITH(planned("a.py", step_on("g[1-")), ContainsSubstring("SLURM_STEP_NODELIST"));
  CHECK_THROWS_WITH(planned("a.py", step_on("g[1-2]", {{"SLURM_NODEID", "2"}})), ContainsSubstring("SLURM_NODEID"));

  const Environment script{{"SLURM_JOB_ID", "7"}, {"SLURM_JOB_NUM_NODES", "4"}, {"SLURM_PROCID", "0"}};
  CHECK(planned("a.py", script).rendezvous.max_nodes == 1);
  CHECK_THAT(planned("a.py", script).notices.at(0), ContainsSubstring("give --nnodes 4"));
  CHECK_THAT(planned("--nnodes 2 --master-addr n1 a.py", script).notices.at(0), ContainsSubstring("put srun in front"));
  CHECK(planned("--nnodes 1 a.py", script).notices.empty());
  CHECK(planned("--nnodes 2 --node-rank 1 a.py", script).rendezvous.node_rank == 1);
  CHECK(planned<RemoteSpec>("--nnodes 3 a.py", script).node_count == 3);
}

TEST_CASE("a step's variables count only for its tasks") {
  const auto is_task = [](const std::string& descends_from, const Environment& more = {}) {
    return idist::slurm::is_task(variables_of(step_on("g[1-2]", more)), {.step = descends_from});
  };
  CHECK(is_task("7.0"));
  CHECK_FALSE(is_task("7.batch"));
  CHECK_FALSE(is_task("6.0"));
  CHECK(is_task("8.0", {{"SLURM_HET_SIZE", "2"}}));
  CHECK(is_task(""));
  CHECK(is_task("", {{"ENVIRONMENT", "BATCH"}, {"SLURM_UMASK", "0022"}}));
  CHECK_FALSE(is_task("", {{"ENVIRONMENT", "BATCH"}}));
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

TEST_CASE("the forms in which people give slots all mean the same") {
  for (const char* text : {"a slots:4\nb slots: 4", "a slots 4\nb Slots 4", "hostname slots\na 4\nb 4", "a,4\nb,4",
                           "Host,Slots\na,4\nb,4", "a : 4\nb\u00a0slots=4", "a:4,b:4", "a:2\nb:4\na:2"}) {
    CHECK(parse_host_file(text, "F") == std::vector<Host>{{"a", "", 4}, {"b", "", 4}});
    CHECK(parse_discovered_hosts(text).size() == 2);
  }
}

TEST_CASE("a heading, a further column or a port is not taken for a host or for slots") {
  for (const char* wrong :
       {"n1 10.0.0.1\nn2 10.0.0.2", "n1 gpu\nn2 gpu", "n1:4 fast", "n1 n1.example.org", "NODELIST\nn1", "name ip\nn1",
        "me@n1:2222", "me@n1:22", "n1:2222", "n1 4.0", "10.0.0.010", "[workers]\nn1"}) {
    CHECK_THROWS_WITH(parse_host_file(wrong, "F"), StartsWith("F:1:"));
  }
  for (const char* wrong : {"host,slots\nn1,4\nTotal,4", "host,slots\nn1,4\nn2,#N/A"}) {
    CHECK_THROWS_WITH(parse_host_file(wrong, "F"), StartsWith("F:3:"));
  }
  CHECK(parse_host_file("me@n1 slots=22", "F").at(0).slots == 22);
  CHECK(parse_host_file("n1 n2 n3", "F").size() == 3);
}

TEST_CASE("bytes are UTF-8 unless a byte order mark says UTF-16") {
  using namespace std::string_literals;
  CHECK(decode_text("\xff\xfe\xe9\0\x3d\xd8\x00\xde"s, "F") == "\u00e9\U0001f600");
  CHECK(decode_text("a\n\xef\xbb\xbfz", "F") == "a\nz");
  CHECK_THROWS_WITH(decode_text("a\0\n\0"s, "F"), StartsWith("F:1: this is not UTF-8"));
  CHECK_THROWS_WITH(decode_text("a\ncaf\xe9\n", "F"), StartsWith("F:2: this is not UTF-8"));
  CHECK_THROWS_WITH(decode_text("\xff\xfe\n\0\x3d\xd8"s, "F"), StartsWith("F:2: this is not UTF-16"));
  CHECK_THROWS_WITH(decode_text("a\xef\xbb\xbfz", "F"), StartsWith("F:1: a byte order mark"));
  for (const char* appended : {"\nB=22\n", "B=2\n", "B=22\n"}) {
    CHECK_THROWS_WITH(decode_text("\xff\xfez\0"s + appended, "F"), StartsWith("F:1: UTF-16 ends here"));
  }
}

TEST_CASE("a job past a limit is refused, and a dry run within them is cut short") {
  for (const char* line : {"-H n[1-65536]:4096", "-H n[1-65537]", "-H n1:4097", "-H n1:4096,n1", "-H n1,n2 -np 1048577",
                           "-H n[1-257] --nproc-per-node 4096", "--nnodes 257 --nproc-per-node 4096 --master-addr n1",
                           "--nnodes 2:300 -H n[1-300]:4096"}) {
    CHECK_THROWS_AS(planned<RemoteSpec>(std::string(line) + " a.py"), UsageError);
  }
  CHECK(planned<RemoteSpec>("-np 8192 -H n[1-300]:4096 a.py").node_count == 2);
  CHECK_THAT(describe_job(planned<RemoteSpec>("-H n[1-256]:4096 a.py")),
             EndsWith("node 255: n256\nranks 1044480 to 1048575: not shown\n"));
}

TEST_CASE("an env file's line gives what a shell would, or is refused") {
  for (const char* text :
       {"export A=1 B=2", "export A=1; export B='2';", "A=1; export A\nB=2 # C=3", "A=1\nB=2\nexport A B"}) {
    CHECK(parse_env_file(text, "F", {}) == Environment{{"A", "1"}, {"B", "2"}});
  }
  for (const char* wrong :
       {"A=1 B=2", "A=1;", "export A=7.0;8.0", "A=/a:~/b", "A=~me", "A=$1", "A=a\\ b", "A=a\\", "A=a'b'", "A=(1 2)",
        "export A=x y", "export A={1..3}", "A=1 && B=2", "A+=1", "unset A", "A: 1", "A=1\u00a0", "source other"}) {
    CHECK_THROWS_WITH(parse_env_file(wrong, "F", {}), StartsWith("F:1:"));
  }
}

TEST_CASE("a config file's value is taken as it is written, or refused") {
  CHECK(planned("--config F a.py", {}, "rdzv-id = 1.10 # the version").rendezvous.run_id == "1.10");
  CHECK(planned("--config F --role= a.py", {}, "local-ranks-filter = []\nenv = []\nnnodes = ''").notices ==
        Words{"F:3: nnodes has no effect, since its value is empty"});
  for (const char* wrong : {"secret-file = ''", "hostfile = ' '", "hosts = []", "env-file = ['']", "log-dir = false",
                            "log-dir = '~/logs'", "events = '$HOME/events'"}) {
    CHECK_THROWS_WITH(planned("--config F a.py", {}, wrong), StartsWith("F:1:"));
  }
  for (const char* wrong : {"params: {cache_capacity: 010}", "timeline: {filename: ~/t}",
                            "timeline: {filename: !ENV T}", "{controller: gloo, controller: mpi}", "params\u00a0:"}) {
    CHECK_THROWS_WITH(parse_horovod_config(wrong, "F"), StartsWith("F:1:"));
  }
}

TEST_CASE("TOML that would derail its parser is refused, and the same text in quotes is not") {
  for (const char* wrong : {"[=", "[[ .", "role = [}", "role = {", "role = 1979-05-27T:00:00", "role = \u00e9",
                            "role\u00e9 = 1", "role = \"\"\"\\\u00e9\"\"\""}) {
    CHECK_THROWS_WITH(parse_config(std::string("nnodes = 1 # \u00e9 [:\n") + wrong, "F"), StartsWith("F:2:"));
  }
  std::string dotted;
  for (int i = 0; i < 100000; ++i) dotted += "a.";
  CHECK_THROWS_WITH(parse_config(dotted + "a = 1", "F"), ContainsSubstring("too many dots"));
  CHECK(parse_config("role = '" + dotted + "'", "F").text("role") == dotted);
  for (const char* quoted : {"'[\u00e9:{\"}'", "\"[\u00e9:{\\\"}\"", "'''\n[\u00e9:{\"}'''"}) {
    CHECK(parse_config(std::string("role = ") + quoted, "F").text("role") == "[\u00e9:{\"}");
  }
  CHECK(parse_config("env = [\n  'A=1', # it's\n  'B=:',\n]", "F").all("env").size() == 2);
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
    const JobSpec spec = planned("--config F a.py", {}, bytes);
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
    for (const auto& node : planned<RemoteSpec>(options + " a.py").nodes) {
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
  CHECK(planned("-np 2 -H localhost:4 a.py").workers == 2);
}
