#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <climits>

#include "launcher/cli/options.hpp"
#include "tests/unit/plan_job.hpp"

using namespace idistrun::cli;
using namespace idistrun::config;
using namespace idistrun::job;
using namespace idistrun::plan;
using namespace std::chrono_literals;

namespace {

std::string endpoint(const std::string& options, const Environment& environment = {}) {
  const RendezvousSpec nodes = planned(options + " a.py", environment).rendezvous;
  return nodes.host + " " + std::to_string(nodes.port);
}

}  // namespace

TEST_CASE("options are read in argparse's spellings") {
  for (const char* form :
       {"--nproc-per-node 2", "--nproc_per_node=2", "--nproc_per 2", "--nproc-per-node 9 --nproc 2", "-np=2"}) {
    CHECK(planned(std::string(form) + " a.py").workers == 2);
  }
  for (const char* form : {"-r3", "-r=3", "-r 3", "-mr 3", "--red 3"}) {
    CHECK(planned(std::string(form) + " a.py").output.route(0, Stream::err).to_file);
  }
  CHECK(planned("--rdzv-conf= --rdzv-id= a.py").rendezvous.run_id == "fresh");
  for (const std::string role : {"[a,b]", "[[11]]", "{}", "=a="})
    CHECK(planned("--role=" + role + " a.py").role == role);
  CHECK(planned("--node 0 a.py").rendezvous.node_rank == 0);  // in spite of our own --node-timeout
}

TEST_CASE("the last of a switch and its negation wins, and both can be given to another node") {
  CHECK_FALSE(planned("--keep-descendants --no_keep_descendants a.py").keep_descendants);
  CHECK(planned("--no-keep-descendants --keep-descendants a.py").keep_descendants);
  CHECK(planned("--nnodes 2 --rdzv-endpoint n1 --no-pmi a.py").line_for_other_nodes ==
        "idistrun --nnodes=2 --rdzv-endpoint=n1 --no-pmi a.py");
}

TEST_CASE("the line for the other nodes leaves out what is true of this node alone") {
  const auto line = [](const std::string& options) {
    return planned("--nnodes 2 --rdzv-endpoint n1 " + options + " a.py").line_for_other_nodes;
  };
  const std::string start = "idistrun --nnodes=2 --rdzv-endpoint=n1 ";
  CHECK(line("--rdzv-conf is_host=0") == start + "a.py");
  CHECK(line("--rdzv-conf is_host=1,timeout=9") == start + "--rdzv-conf=timeout=9 a.py");
  CHECK(line("--node-rank 0 --local-addr n1") == start + "--node-rank=ITS_RANK --local-addr=ITS_ADDRESS a.py");
}

TEST_CASE("an abbreviation means torchrun's option, else horovodrun's, else ours") {
  using Names = std::vector<std::string_view>;
  CHECK(expand_abbreviation("pr") == Names{"print-completion"});
  CHECK(expand_abbreviation("pre") == Names{"prefix-output-with-timestamp"});
  CHECK(expand_abbreviation("prel") == Names{"preload"});
  CHECK(expand_abbreviation("ver") == Names{"verbose", "version"});
  for (const Option& option : all_options()) {
    CHECK(find_option(option.name) == &option);
    for (std::string_view prefix = option.name; !prefix.empty(); prefix.remove_suffix(1)) {
      const auto fits = [&](const Option& other) { return other.name.starts_with(prefix); };
      if (std::ranges::count_if(all_options(), fits) == 1) CHECK(expand_abbreviation(prefix) == Names{option.name});
    }
  }
}

TEST_CASE("one -- next to the program is dropped") {
  CHECK(planned("-- a.py x").program.arguments == Words{"x"});
  CHECK(planned("a.py -- x").program.arguments == Words{"x"});
  CHECK(planned("a.py -- -- x").program.arguments == Words{"--", "x"});
  CHECK(planned("-- a.py -- x").program.arguments == Words{"--", "x"});
  CHECK(planned("a.py x -- y").program.arguments == Words{"x", "--", "y"});
}

TEST_CASE("the endpoint comes from options, then variables, then defaults") {
  const Environment exported{{"MASTER_ADDR", "head"}, {"MASTER_PORT", "7"}};
  CHECK(endpoint("--nnodes 2") == "127.0.0.1 29500");
  CHECK(endpoint("--nnodes 2", exported) == "head 7");
  CHECK(endpoint("--nnodes 2 --master-addr n2", exported) == "n2 7");
  CHECK(endpoint("--nnodes 2 --master-addr n2 --master-port 8 --rdzv-endpoint n3:9") == "n3 9");
  CHECK(endpoint("--nnodes 2 --rdzv-backend c10d --rdzv-endpoint n3", exported) == "n3 29400");
  CHECK(endpoint("--nnodes 2 --rdzv-endpoint [fd00::1]:9") == "fd00::1 9");
  CHECK(endpoint("--nnodes 2 --rdzv-endpoint fd00::1") == "fd00::1 29500");
  CHECK(endpoint("--nnodes 1", exported) == "127.0.0.1 0");
  CHECK(endpoint("--master-addr n2 --master-port 8") == "n2 8");
  CHECK(endpoint("--standalone --master-port 8") == "127.0.0.1 0");
}

TEST_CASE("what torchrun ignores or reads as Python does is no error") {
  for (const std::string line :
       {"--standalone --nnodes 1:4", "--standalone --rdzv-backend x --rdzv-endpoint : --node-rank 3 --master-port -1",
        "--nnodes 1:4 --rdzv-backend c10d --rdzv-endpoint localhost:0", "--nnodes 1 --node-rank 1",
        "--exit-barrier-timeout inf", "--ex 1.5", "--e null", "--monitor-interval +1e-1", "--local-ranks-filter=-1"}) {
    const RendezvousSpec nodes = planned(line + " a.py").rendezvous;
    CHECK(std::tuple(line, nodes.max_nodes, nodes.port) == std::tuple(line, 1, 0));
  }
  CHECK(planned("--run-path -m --no-python a.py").program.command == planned("a.py").program.command);
  CHECK(planned("--shutdown-timeout 1_200 a.py").grace == 20min);
  CHECK(planned("--max-restarts 99999999999 a.py").max_restarts == INT_MAX);
  CHECK(planned("--rdzv-conf cas_backoff_max_seconds=1,join_timeout=2147483647 a.py").notices.empty());
}

TEST_CASE("durations take a unit") {
  CHECK(parse_duration("90") == 90s);
  CHECK(parse_duration("1.5") == 1500ms);
  CHECK(parse_duration("5m") == 5min);
  CHECK(parse_duration("2h") == 2h);
  CHECK(parse_duration("1e99") == 10 * 366 * 24h);
  for (const char* wrong : {"", "s", "-1", "5 m", "5min", "inf", "nan"}) CHECK_FALSE(parse_duration(wrong));
}

TEST_CASE("workers get whole cores, near their GPUs") {
  using Sets = std::vector<CpuSet>;
  CHECK(planned("--nproc-per-node 2 --bind core a.py").cpu_sets == Sets{{0, 1, 4, 5}, {2, 3, 6, 7}});
  CHECK(planned("--nproc-per-node 3 --bind core a.py").cpu_sets == Sets{{0, 4}, {1, 5}, {2, 3, 6, 7}});
  CHECK(planned("--nproc-per-node gpu --numa-binding node a.py").cpu_sets ==
        Sets{{2, 3, 6, 7}, {2, 3, 6, 7}, {0, 1, 4, 5}});
  CHECK(planned("--nproc-per-node gpu --numa-binding exclusive a.py").cpu_sets == Sets{{2, 6}, {3, 7}, {0, 1, 4, 5}});
  CHECK(planned("--nproc-per-node gpu --numa-binding core-complex a.py").cpu_sets == Sets{{2, 6}, {3, 7}, {0, 4}});
  for (const CpuSet& set : planned("--nproc-per-node 20 --bind core a.py").cpu_sets) CHECK(set.size() == 1);
  // A GPU on a NUMA node that the mask excludes must not draw its worker out of the mask.
  CHECK(bind_workers(Binding::socket, 1, {{.id = 5, .numa_node = 0}}, {{1}}) == Sets{{5}});
}

TEST_CASE("ranks above 9 can be redirected") {
  const OutputSpec output = planned("--nproc-per-node 12 --redirects 11:2 a.py").output;
  CHECK_FALSE(output.route(11, Stream::err).to_console);
  CHECK(output.route(11, Stream::out).to_console);
  CHECK(output.route(1, Stream::err).to_console);
}

TEST_CASE("a launcher that pip has put in an environment prefers that environment's Python") {
  const auto python = [](const Words& files, const Environment& environment = {}) {
    Machine machine = imagined_machine();
    machine.launcher = "/env/bin/idistrun";
    machine.environment.insert(environment.begin(), environment.end());
    machine.inspect = [&files, others = machine.inspect](const std::string& path) {
      const bool exists = path.starts_with("/env/") && std::ranges::count(files, path.substr(5)) > 0;
      return exists ? FileFacts{FileFacts::Kind::file, true} : others(path);
    };
    return std::get<JobSpec>(plan_launch(parse_command_line({"idistrun", "a.py"}), machine)).program.command.front();
  };
  const std::string from_wheel = "share/idistrun/from-wheel";
  CHECK(python({"bin/python3", from_wheel}) == "/env/bin/python3");
  CHECK(python({from_wheel}) == "/bin/python3");
  CHECK(python({"bin/python3", "pyvenv.cfg", "conda-meta"}) == "/bin/python3");
  CHECK(python({"bin/python3", from_wheel, "pipx_metadata.json"}) == "/bin/python3");
  CHECK(python({"bin/python3", from_wheel, "uv-receipt.toml"}) == "/bin/python3");
  CHECK(python({"bin/python3", from_wheel}, {{"PYTHON_EXEC", "pypy"}}) == "/bin/pypy");
}
