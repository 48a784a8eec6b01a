// faulty FAULT CULPRIT: a program on the library, in which that rank has that fault.
#include <unistd.h>

#include <csignal>
#include <idist/idist.hpp>
#include <map>

namespace {

using namespace std::chrono_literals;

bool is_culprit = false;
std::chrono::milliseconds timeout = 600s;

void check_loss() { throw std::domain_error("loss is nan"); }

void read_from_bucket() { ::sleep(3600); }

void reduce() { idist::all_reduce(1.0); }

void train(void (*fault)(), void (*step_of)() = reduce) {
  idist::Parallel({.timeout = timeout}).run([&](int /*local_rank*/) {
    for (int step = 0; step < 6; ++step) {
      if (step == 3 && is_culprit) fault();
      step_of();
    }
  });
}

void pass_along() {
  const int rank = idist::get_rank();
  double value = 1;
  if (rank > 0) idist::recv(value, rank - 1);
  if (rank + 1 < idist::get_world_size()) idist::send(value, rank + 1);
  idist::barrier();
}

void without_parallel() {
  idist::initialize("auto", {.timeout = timeout});
  idist::barrier();
  if (is_culprit) check_loss();
  idist::barrier();
}

void slow_to_exit() {
  try {
    train(check_loss);
  } catch (const std::exception&) {
    ::sleep(is_culprit ? 2 : 0);
    throw;
  }
}

const std::map<std::string, void (*)()> faults = {
    {"exception", [] { train(check_loss); }},
    {"without_parallel", without_parallel},
    {"slow_to_exit", slow_to_exit},
    {"exit_code", [] { train([] { ::_exit(3); }); }},
    {"segfault", [] { train([] { std::raise(SIGSEGV); }); }},
    {"killed", [] { train([] { std::raise(SIGKILL); }); }},
    {"quick_exit", [] { train([] { ::_exit(0); }); }},
    {"stray_call", [] { train([] { idist::barrier(); }); }},
    {"stuck", [] { train(read_from_bucket); }},
    {"stuck_stage", [] { train(read_from_bucket, pass_along); }},
    {"stuck_before_joining", [] { is_culprit ? read_from_bucket() : train(nullptr); }},
    {"stopped", [] { train([] { std::raise(SIGSTOP); }); }},
    {"timeout_of_collective", [] { timeout = 8s, train(read_from_bucket); }},
};

}  // namespace

int main(int /*argc*/, char** argv) {
  const char *rank = std::getenv("RANK"), *seconds = std::getenv("GROUP_TIMEOUT");
  is_culprit = rank && std::string_view(rank) == argv[2];
  if (seconds) timeout = std::chrono::seconds(std::stoi(seconds));
  faults.at(argv[1])();
}
