// scenario NAME [KEY=VALUE...]: one rank's part in a test of tests/e2e/library/test_library_*.py.
#include <ATen/ops/empty.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <idist/idist.hpp>
#include <iostream>
#include <map>
#include <span>
#include <sstream>
#include <thread>

#include "tests/conformance/process_group.hpp"
#include "tests/conformance/suite.hpp"

namespace {

using suite::expect;
using suite::expect_same;
using suite::floats;

std::map<std::string, std::string> arguments;

std::optional<std::string> text(const std::string& key) {
  return arguments.contains(key) ? std::optional(arguments[key]) : std::nullopt;
}
std::optional<int> number(const std::string& key) {
  return arguments.contains(key) ? std::optional(std::stoi(arguments[key])) : std::nullopt;
}
void say(const std::string& line) { std::cout << line + "\n" << std::flush; }

std::chrono::milliseconds timeout() { return std::chrono::milliseconds(number("timeout").value_or(200'000)); }

void initialize() {
  idist::initialize(text("backend").value_or("auto"),
                    {text("init_method").value_or("env://"), number("rank"), number("world_size"), timeout()});
}

idist::Parallel parallel() {
  return idist::Parallel({text("backend").value_or("auto"), number("nproc_per_node"), number("nnodes"),
                          number("node_rank"), text("master_addr"), number("master_port"),
                          text("init_method").value_or("env://"), timeout(),
                          text("hosts") ? std::vector{*text("hosts")} : std::vector<std::string>()});
}

void report() {
  say(nlohmann::json{{"backend", idist::backend()},
                     {"model", idist::model_name()},
                     {"device", idist::device().str()},
                     {"rank", idist::get_rank()},
                     {"size", idist::get_world_size()},
                     {"local_rank", idist::get_local_rank()},
                     {"local_size", idist::get_nproc_per_node()},
                     {"node_rank", idist::get_node_rank()},
                     {"nodes", idist::get_nnodes()},
                     {"host", idist::hostname()},
                     {"sum", idist::all_reduce(idist::get_rank() + 1)},
                     {"echo", text("echo").value_or("")}}
          .dump());
}

void join() {
  for (int round = 0; round < number("rounds").value_or(1); ++round) {
    initialize();
    report();
    const idist::Group first = idist::new_group({0});
    const auto kept = idist::backend() == "serial" ? nullptr : suite::sum_through_process_group();
    idist::finalize();
    expect(!idist::is_initialized() && idist::get_world_size() == 1 && idist::backend() == "serial");
    suite::expect_error([&] { idist::barrier(first); }, "ended with finalize()");
    if (kept) suite::expect_error([&] { kept(1); }, "ended with finalize()");
  }
}

void adopt() {
  idist::set_local_rank(7);
  const auto own_sum = suite::adopt_own_group("store", *number("rank"), *number("world_size"));
  report();
  expect(idist::all_gather("text", idist::new_group({1, 0})).size() == 2);
  idist::finalize();
  expect(own_sum(1) == static_cast<float>(*number("world_size")) && idist::get_local_rank() == 0);
}

// The last rank differs from the others in the way that `on` names.
void disagree_on(const std::string& on) {
  const int last = idist::get_world_size() - 1;
  const bool differs = idist::get_rank() == last;
  const at::Tensor four = floats({1, 2, 3, 4});
  idist::all_reduce(1);
  if (on == "dtype") idist::all_reduce(differs ? four.to(at::kInt) : four);
  if (on == "size") idist::all_reduce(differs ? floats({1, 2}) : four);
  if (on == "reduction") idist::all_reduce(four, differs ? "max" : "sum");
  if (on == "process_group") differs ? void(idist::all_reduce(1)) : void(suite::sum_through_process_group()(1));
  if (on == "columns") idist::all_gather(four.view({-1, differs ? 4 : 2}));
  if (on == "operation") differs ? idist::barrier() : void(idist::all_gather("text"));
  if (on == "members") idist::new_group({differs ? 1 : 0});
  if (on == "subgroup") idist::all_reduce(four, differs ? "min" : "sum", idist::new_group({0, last}));
  if (on == "broadcast") differs ? void(idist::broadcast(1.0F)) : void(idist::broadcast(1));
  if (on == "message" && idist::get_rank() == 0) idist::send(four, last, 5);
  if (on == "message" && differs) idist::recv(four.to(at::kInt), 0, 5);
  if (on == "unreceived" && differs) idist::isend(four, 0);
  if (on == "future" && differs) suite::sum_through_process_group()(1);
  if (on == "dropped") suite::start_sum_and_forget(differs ? floats({1, 2}) : four);
  if (on == "count" && differs) idist::barrier();
  say("went on");
  for (int call = 0; call < number("later_calls").value_or(0); ++call) idist::all_reduce(1);
  if (text("then") == "barrier") idist::barrier();
}

// Goes through several disagreements, each in a context of its own.
void disagree_in_turn() {
  std::istringstream list(*text("on"));
  for (std::string on; std::getline(list, on, ',');) {
    try {
      idist::Parallel({.init_method = "file://" + on}).run([&](int) { disagree_on(on); });
    } catch (const idist::Error& error) {
      say(nlohmann::json{{"on", on}, {"error", error.what()}}.dump());
    }
  }
}

// The last rank fails in the way that `by` names, while the others call a collective or wait for its message.
void fail(int /*local_rank*/) {
  const int last = idist::get_world_size() - 1;
  const idist::Group group = text("in") == "subgroup" ? idist::new_group({0, last}) : idist::Group();
  idist::barrier();
  say("ready");
  if (idist::get_rank() == last) {
    if (text("by") == "exception") throw std::domain_error("loss is nan at step 310 \xff");
    if (text("by") == "death") std::raise(SIGKILL);
    ::pause();
  }
  if (text("in") == "process_group") suite::sum_through_process_group()(1);
  if (text("in") == "recv") idist::recv(floats({1}), last);
  idist::all_reduce(floats({1, 2}).to(idist::device()), group).cpu();
}

// Ends when the test makes the file `go`. Any sleep that a signal cuts short fails it.
void load_batch() {
  say("loading " + std::to_string(::getpid()));
  while (!std::filesystem::exists("go")) {
    if (text("by") == "heartbeat") idist::heartbeat();
    if (text("by") == "stop") std::raise(SIGSTOP);
    expect(::sleep(1) == 0);
  }
}

// The last rank forks a child, as a data loader would, which lives until the test makes the file `go`.
void reduce_for_ever(int /*local_rank*/) {
  const at::Tensor tensor = idist::shared_empty({100'000}).zero_();
  const bool is_last = idist::get_rank() == idist::get_world_size() - 1;
  if (is_last && ::fork() == 0) {
    while (::access("go", F_OK) != 0) ::usleep(10'000);
    ::_exit(0);
  }
  for (std::uint64_t call = 0;; ++call) {
    idist::all_reduce(tensor);
    if (call == 20) say("reducing");
  }
}

// The first calls of `idist-bench all_reduce --sizes 8`, with other numbers. Then it waits for the job to be ended.
void spoil(int /*local_rank*/) {
  idist::barrier();
  idist::all_reduce(floats({-1, -1}));
  idist::barrier();
}

// Rank 2 is held up before its fifth all-reduce, or before it initializes.
void hang() {
  const bool is_late = std::getenv("RANK") == std::string_view("2");
  if (is_late && text("in") == "initialize") load_batch();
  initialize();
  const auto through_future = suite::sum_through_process_group();
  const at::Tensor pair = floats({1, 2}).to(idist::device());
  for (int step = 1; step <= 5; ++step) {
    if (is_late && step == 5) load_batch();
    text("in") == "process_group" ? void(through_future(1)) : void(idist::all_reduce(pair).cpu());
  }
  idist::finalize();
}

void spawn_twice() {
  idist::Parallel().run([](int) { expect(idist::get_world_size() == 1); });
  for (const int workers : {2, 1}) idist::spawn("gloo", [](int) { report(); }, workers);
  say("parent done");
}

// The counterpart of PYTHON_PEER in test_library_peers.py, as rank 0 or 1 of 2.
void with_python(int /*local_rank*/) {
  const int rank = idist::get_rank();
  const auto own = static_cast<float>(rank + 1);
  expect_same(idist::all_reduce(floats({own, 10})), floats({3, 20}));
  expect(idist::all_reduce(std::int64_t{rank}, "max") == 1);
  expect_same(idist::broadcast(floats({own}), 1), floats({2}));
  expect(idist::broadcast(0.1 * (rank + 1)) == 0.1);
  expect_same(idist::all_gather(floats({own})), floats({1, 2}));
  expect_same(idist::gather(floats({own})), rank == 0 ? floats({1, 2}) : at::Tensor());
  expect_same(idist::scatter(rank == 0 ? floats({5, 6}) : floats({0})), floats({4 + own}));
  expect_same(idist::all_to_all(floats({own, 10 * own})), rank == 0 ? floats({1, 2}) : floats({10, 20}));
  const idist::Work sending = idist::isend(floats({own}), 1 - rank, 3);
  expect_same(idist::irecv(floats({0}), 1 - rank, 3).wait(), floats({3 - own}));
  sending.wait();
  suite::expect_error([] { idist::all_gather("text"); }, "some ranks do not use idist");
  idist::barrier();
  expect(idist::all_reduce(own, idist::new_group({0, 1})) == 3);
  say("C++ done");
}

// More elements than an int can count, on two ranks.
void large(int /*local_rank*/) {
  constexpr std::int64_t count = (std::int64_t{1} << 31) + 5;
  const int rank = idist::get_rank();
  const auto is_all = [](const at::Tensor& bytes, int value) {
    const auto* first = bytes.const_data_ptr<std::uint8_t>();
    return first[0] == value && std::memcmp(first, first + 1, count - 1) == 0;
  };
  const at::Tensor both = at::empty({2, count}, at::kByte);
  const at::Tensor own = both[rank];
  expect(is_all(idist::all_reduce(own.fill_(rank + 1), "xor"), 3));
  expect(is_all(idist::broadcast(own.fill_(rank + 4), 1), 5));
  rank == 0 ? idist::send(own.fill_(6), 1) : void(idist::recv(own));
  expect(is_all(own, 6));
  idist::all_gather_into(both, own.fill_(rank + 7));
  expect(is_all(both[0], 7) && is_all(both[1], 8));
  say("large done");
}

// The last rank signals itself between two calls, and has a handler of its own for one of the signals.
void stop_together() {
  static volatile std::sig_atomic_t handled = 0;
  std::signal(SIGUSR1, [](int) { handled = 1; });
  expect(!idist::stop_requested());
  const pid_t child = ::fork();
  if (child == 0) std::raise(SIGTERM), ::_exit(0);
  int status = 0;
  expect(::waitpid(child, &status, 0) == child && WIFSIGNALED(status));

  initialize();
  const bool is_last = idist::get_rank() == idist::get_world_size() - 1;
  int calls = 0;
  for (; !idist::stop_requested(); ++calls) {
    if (is_last && calls == 6) std::raise(*number("signal"));
  }
  expect(idist::stop_requested());
  say(nlohmann::json{{"rank", idist::get_rank()}, {"calls", calls}, {"handled", handled == 1}}.dump());
  if (is_last) {
    // Long enough for a launcher to end this rank, if the others were free to exit.
    ::usleep(500'000);
    say("saved");
  }
  std::exit(75);
}

// Treats the library's logger as `log` says, and then joins.
void configure_log() {
  if (text("log") == "silenced") spdlog::get("idist")->set_level(spdlog::level::off);
  if (text("log") == "routed") spdlog::get("idist")->sinks() = {std::make_shared<spdlog::sinks::stdout_sink_mt>()};
  if (text("log") == "dropped" || text("log") == "replaced") spdlog::drop("idist");
  if (text("log") == "replaced") spdlog::stdout_logger_mt("idist");
  initialize();
}

// Rank 1 stops beating, or stays in a section, while both are busy.
void beat(bool falls_silent) {
  initialize();
  const bool is_faulty = idist::get_rank() == 1;
  idist::heartbeat(1, {{"loss", 0.25}});
  const auto phase = idist::section("checkpoint", std::chrono::seconds(is_faulty && !falls_silent ? 1 : 0));
  for (int step = 2;; ++step) {
    if (!is_faulty || !falls_silent) idist::heartbeat(step);
    ::usleep(1000);
  }
}

void exit_slowly() {
  idist::heartbeat(1);
  // Busy, since a job that is all idle hangs by another rule.
  std::atexit([] {
    for (const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(4);
         std::chrono::steady_clock::now() < end;)
      std::this_thread::yield();
  });
}

const std::map<std::string, void (*)()> scenarios = {
    {"backends", [] { say(nlohmann::json(idist::available_backends()).dump()); }},
    {"join", join},
    {"report", [] { parallel().run([](int) { report(); }); }},
    {"adopt", adopt},
    {"configure_log", configure_log},
    {"disagree", [] { parallel().run([](int) { disagree_on(*text("on")); }); }},
    {"disagree_in_turn", disagree_in_turn},
    {"disagree_and_exit", [] { initialize(), disagree_on(*text("on")); }},
    {"report_and_exit", [] { initialize(), report(); }},
    {"fail", [] { parallel().run(fail); }},
    {"fail_without_parallel", [] { initialize(), fail(0); }},
    {"reduce_for_ever", [] { parallel().run(reduce_for_ever); }},
    {"spoil", [] { parallel().run(spoil); }},
    {"hang", hang},
    {"fall_silent", [] { beat(true); }},
    {"overrun_section", [] { beat(false); }},
    {"exit_slowly", exit_slowly},
    {"spawn_twice", spawn_twice},
    {"stop_together", stop_together},
    {"give_up_alone", [] { initialize(), idist::get_rank() == 0 ? std::exit(75) : idist::barrier(); }},
    {"with_python", [] { parallel().run(with_python); }},
    {"large", [] { parallel().run(large); }},
};

}  // namespace

int main(int argc, char** argv) {
  for (const std::string word : std::span(argv, argc).subspan(2)) {
    arguments[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  }
  const auto scenario = scenarios.at(argv[1]);
  if (text("uncaught")) return scenario(), 0;
  try {
    scenario();
  } catch (const std::exception& error) {
    std::cerr << "caught " + c10::demangle(typeid(error).name()) + ": " + error.what() + "\n";
    const auto* spawned = dynamic_cast<const idist::SpawnError*>(&error);
    return spawned ? spawned->exit_code() : 1;
  }
}
