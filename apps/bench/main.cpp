// idist-bench: times a collective, or a training step, among the ranks of whatever job it finds itself in.
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include <CLI/CLI.hpp>
#include <idist/idist.hpp>
#include <idist/training/auto_model.hpp>
#include <idist/training/checkpoint.hpp>
#include <iostream>

#include "apps/bench/trial.hpp"
#include "apps/examples/train/resnet.hpp"

namespace {

using namespace bench;

// A step; a step and a commit; and the commit alone, after a step that is not timed.
constexpr std::array<std::string_view, 3> training_operations{"ddp_step", "committed_step", "commit"};
constexpr std::uint64_t max_bytes = std::uint64_t{1} << 40;

struct Request {
  std::string operation;
  std::string backend = "auto";
  std::vector<std::uint64_t> sizes;
  double seconds = 0.5;
  bool is_shared = false;
  std::string model = "mlp";

  bool trains() const { return std::ranges::count(training_operations, operation) > 0; }
};

void declare_options(CLI::App& app, Request& request) {
  std::vector<std::string> names(training_operations.begin(), training_operations.end());
  for (const auto& [name, operation] : operations) names.push_back(name);
  app.add_option("OPERATION", request.operation, "What to time")->required()->check(CLI::IsMember(names));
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
  app.add_option("--model", request.model, "What a step trains")
      ->check(CLI::IsMember({"mlp", "resnet18"}))
      ->capture_default_str();
  app.footer(
      "Rank 0 prints a line for each size: bytes, then the median, fastest and 99th percentile in microseconds.\n"
      "A call's time is that of its slowest rank. Every result is checked, and a wrong one ends the job.");
}

// On a GPU, a call returns once it is queued.
void finish_on(c10::Device device) {
  if (!device.is_cpu()) c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
}

at::Tensor floats(std::size_t count, bool is_shared) {
  const auto length = static_cast<std::int64_t>(count);
  return is_shared ? idist::shared_empty({length}) : at::empty({length}, idist::device());
}

Ranks ranks_of_job() {
  return {idist::get_rank(), idist::get_world_size(), [] { idist::barrier(); },
          [](std::span<double> values) {
            idist::all_reduce(at::from_blob(values.data(), {std::ssize(values)}, at::kDouble), idist::Op::Max);
          }};
}

Trial collective_trial(Operation operation, const Pattern& pattern, bool is_shared) {
  const at::Tensor input = floats(pattern.inputs(), is_shared);
  const at::Tensor output = pattern.is_in_place() ? input : floats(pattern.outputs(), is_shared);
  const c10::Device device = input.device();
  const auto prepare = [=, host = input.cpu()](int round) {
    pattern.fill(host.data_ptr<float>(), round);
    if (!device.is_cpu()) input.copy_(host);
  };
  const auto call = [=, own = idist::get_rank(), last = idist::get_world_size() - 1] {
    if (operation == Operation::AllReduce) idist::all_reduce(input);
    if (operation == Operation::Broadcast) idist::broadcast(input);
    if (operation == Operation::AllGather) idist::all_gather_into(output, input);
    if (operation == Operation::ReduceScatter) idist::reduce_scatter_into(output, input);
    if (operation == Operation::Reduce) idist::reduce(input);
    if (operation == Operation::Gather) idist::gather_into(output, input);
    if (operation == Operation::Scatter) idist::scatter_into(output, input);
    if (operation == Operation::AllToAll) idist::all_to_all_into(output, input);
    if (operation == Operation::Barrier) idist::barrier();
    if (operation == Operation::PingPong) {
      if (own == 0) idist::send(input, last);
      if (own == 0 || own == last) idist::recv(output, last - own);
      if (own == last) idist::send(output, 0);
    }
    finish_on(device);
  };
  return {prepare, call,
          [=](int round) { pattern.check((device.is_cpu() ? output : output.cpu()).data_ptr<float>(), round); }};
}

// One step on 64 samples a rank, under auto_model: of an MLP 784-512-512-10, or of ResNet-18 with momentum on images
// of 32 x 32. Also returns the gradients' bytes.
std::pair<Trial, std::size_t> training_trial(const Request& request) {
  using namespace torch::nn;
  constexpr int batch = 64;
  const bool is_mlp = request.model == "mlp";
  auto model =
      idist::auto_model(is_mlp ? Sequential(Linear(784, 512), ReLU(), Linear(512, 512), ReLU(), Linear(512, 10))
                               : train::resnet::resnet18(10, /*sync_bn=*/false));
  const std::vector<at::Tensor> parameters = model->parameters();
  const auto optimizer =
      std::make_shared<torch::optim::SGD>(parameters, torch::optim::SGDOptions(0.01).momentum(is_mlp ? 0 : 0.9));
  idist::Checkpoint checkpoint({.directory = "idist-bench"});
  checkpoint.track("model", *model).track("optimizer", *optimizer);
  const at::Tensor images =
      is_mlp ? at::empty({batch, 784}, idist::device()) : at::empty({batch, 3, 32, 32}, idist::device());
  const at::Tensor labels = at::empty({batch}, at::TensorOptions(at::kLong).device(idist::device()));
  at::manual_seed(idist::get_rank());
  std::size_t bytes = 0;
  for (const at::Tensor& parameter : parameters) bytes += parameter.nbytes();
  auto step = [=]() mutable {
    optimizer->zero_grad();
    at::cross_entropy_loss(model(images), labels).backward();
    optimizer->step();
    finish_on(images.device());
  };
  const bool times_step = request.operation != "commit", commits = request.operation != "ddp_step";
  const auto prepare = [=](int) mutable {
    images.normal_();
    labels.random_(10);
    if (!times_step) step();
  };
  const auto call = [=, steps = std::int64_t{0}]() mutable {
    if (times_step) step();
    if (commits) checkpoint.commit(++steps);
  };
  const auto check = [=](int) {
    const at::Tensor own = parameters.back().detach();
    if (idist::broadcast(own.clone()).equal(own)) return;
    throw std::runtime_error("the model of rank " + std::to_string(idist::get_rank()) + " differs from rank 0's");
  };
  return {{prepare, call, check}, bytes};
}

void run(const Request& request) {
  const Ranks ranks = ranks_of_job();
  const auto report = [&](const Trial& trial, std::size_t bytes) {
    const std::vector<double> times = time_calls(ranks, trial, request.seconds);
    if (ranks.own == 0) print_line(bytes, times, /*moves_them=*/request.operation != "barrier");
  };
  if (ranks.own == 0) {
    std::cerr << request.operation << " on " << idist::backend() << "; ranks: " << ranks.count
              << ", nodes: " << idist::get_nnodes() << "\n"
              << heading;
  }
  if (request.trains()) return std::apply(report, training_trial(request));

  const Operation operation = operations.at(request.operation);
  if (operation == Operation::PingPong && ranks.count == 1) throw std::runtime_error("ping_pong needs two ranks");
  std::vector<std::uint64_t> sizes = request.sizes;
  if (sizes.empty() && operation == Operation::Barrier) sizes = {0};
  if (sizes.empty()) sizes = {8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20};
  for (const std::uint64_t bytes : sizes) {
    report(collective_trial(operation, {operation, ranks, bytes}, request.is_shared), bytes);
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
    if (request.trains() && (!request.sizes.empty() || request.is_shared)) {
      throw CLI::ValidationError(request.operation + " has a model of its own; leave out --sizes and --shared");
    }
    idist::Parallel({.backend = request.backend}).run([&](int) { run(request); });
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  } catch (const std::exception& error) {
    std::cerr << "idist-bench: " + std::string(error.what()) + "\n";
    return 1;
  }
}
