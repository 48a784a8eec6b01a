// idist-bench: times a collective, or a training step, among the ranks of whatever job it finds itself in.
#include <CLI/CLI.hpp>
#include <idist/context.hpp>
#include <idist/parallel.hpp>
#include <iostream>

#include "apps/bench/trials.hpp"

namespace {

using bench::Operation;

constexpr const char* training_step = "ddp_step";
constexpr std::uint64_t max_bytes = std::uint64_t{1} << 40;

struct Request {
  std::string operation;
  std::string backend = "auto";
  std::vector<std::uint64_t> sizes;
  double seconds = 0.5;
  bool is_shared = false;
};

void declare_options(CLI::App& app, Request& request) {
  std::vector<std::string> operations{training_step};
  for (const auto& [name, operation] : bench::operations) operations.push_back(name);
  app.add_option("OPERATION", request.operation, "What to time")->required()->check(CLI::IsMember(operations));
  app.add_option("--backend", request.backend, "auto, shm, gloo, nccl or mpi")->capture_default_str();
  app.add_option("--sizes", request.sizes, "Bytes of each rank's float32 input, as in 8,4K,1M (default: 8 to 64M)")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name("BYTES,...")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/false).description(""))
      ->check(CLI::Range(std::uint64_t{0}, max_bytes).description(""));
  app.add_option("--seconds", request.seconds, "About how long to spend on each size")
      ->check([](const std::string& text) {
        double value = 0;
        return CLI::detail::lexical_cast(text, value) && value >= 0 ? "" : "'" + text + "' is no number of seconds";
      })
      ->capture_default_str();
  app.add_flag("--shared", request.is_shared, "Use CPU tensors in shared memory");
  app.footer(
      "Rank 0 prints a line for each size: bytes, then the median, fastest and 99th percentile in microseconds.\n"
      "A call's time is that of its slowest rank. Every result is checked, and a wrong one ends the job.");
}

void run(const Request& request) {
  const bench::Ranks ranks = bench::ranks_of_job();
  const auto report = [&](const bench::Trial& trial, std::size_t bytes) {
    const std::vector<double> times = bench::time_calls(ranks, trial, request.seconds);
    if (ranks.own == 0) bench::print_line(bytes, times, /*moves_them=*/request.operation != "barrier");
  };
  if (ranks.own == 0) {
    std::cerr << request.operation << " on " << idist::backend() << "; ranks: " << ranks.count
              << ", nodes: " << idist::get_nnodes() << "\n"
              << bench::heading;
  }
  if (request.operation == training_step) return std::apply(report, bench::training_trial());

  const Operation operation = bench::operations.at(request.operation);
  std::vector<std::uint64_t> sizes = request.sizes;
  if (sizes.empty() && operation == Operation::Barrier) sizes = {0};
  if (sizes.empty()) sizes = {8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20};
  for (const std::uint64_t bytes : sizes) {
    report(bench::collective_trial(operation, {operation, ranks, bytes}, request.is_shared), bytes);
  }
}

}  // namespace

int main(int argc, char** argv) {
  Request request;
  CLI::App app("Times a collective or a training step. Start it with idistrun, torchrun, mpirun or srun.",
               "idist-bench");
  declare_options(app, request);
  try {
    app.parse(argc, argv);
    if (request.operation == training_step && (!request.sizes.empty() || request.is_shared)) {
      throw CLI::ValidationError("ddp_step has a model of its own; leave out --sizes and --shared");
    }
    idist::Parallel({.backend = request.backend}).run([&](int) { run(request); });
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  } catch (const std::exception& error) {
    std::cerr << "idist-bench: " + std::string(error.what()) + "\n";
    return 1;
  }
}
