// mpi_peer OPERATION SECONDS BYTES...: idist-bench's measurement of plain MPI. scripts/bench builds it for each MPI.
#include <mpi.h>

#include <cstdlib>
#include <memory>

#include "apps/bench/trial.hpp"

namespace {

using bench::Operation;

// Aligned as LibTorch aligns a tensor.
std::shared_ptr<float> floats(std::size_t count) {
  return {static_cast<float*>(std::aligned_alloc(64, count * sizeof(float) / 64 * 64 + 64)), std::free};
}

bench::Trial trial_of(Operation operation, const bench::Ranks& ranks, const bench::Pattern& pattern) {
  const std::shared_ptr<float> input = floats(pattern.inputs());
  const std::shared_ptr<float> output = pattern.is_in_place() ? input : floats(pattern.outputs());
  const auto call = [=, in = input.get(), out = output.get(), inputs = static_cast<int>(pattern.inputs()),
                     outputs = static_cast<int>(pattern.outputs()), all = MPI_COMM_WORLD, own = ranks.own,
                     last = ranks.count - 1] {
    const int share = inputs / (last + 1);
    if (operation == Operation::AllReduce) MPI_Allreduce(MPI_IN_PLACE, in, inputs, MPI_FLOAT, MPI_SUM, all);
    if (operation == Operation::Broadcast) MPI_Bcast(in, inputs, MPI_FLOAT, 0, all);
    if (operation == Operation::AllGather) MPI_Allgather(in, inputs, MPI_FLOAT, out, inputs, MPI_FLOAT, all);
    if (operation == Operation::ReduceScatter) MPI_Reduce_scatter_block(in, out, outputs, MPI_FLOAT, MPI_SUM, all);
    if (operation == Operation::Reduce)
      MPI_Reduce(own == 0 ? MPI_IN_PLACE : in, in, inputs, MPI_FLOAT, MPI_SUM, 0, all);
    if (operation == Operation::Gather) MPI_Gather(in, inputs, MPI_FLOAT, out, inputs, MPI_FLOAT, 0, all);
    if (operation == Operation::Scatter) MPI_Scatter(in, share, MPI_FLOAT, out, share, MPI_FLOAT, 0, all);
    if (operation == Operation::AllToAll) MPI_Alltoall(in, share, MPI_FLOAT, out, share, MPI_FLOAT, all);
    if (operation == Operation::Barrier) MPI_Barrier(all);
    if (operation == Operation::PingPong) {
      if (own == 0) MPI_Send(in, inputs, MPI_FLOAT, last, 0, all);
      if (own == 0 || own == last) MPI_Recv(out, inputs, MPI_FLOAT, last - own, 0, all, MPI_STATUS_IGNORE);
      if (own == last) MPI_Send(out, inputs, MPI_FLOAT, 0, 0, all);
    }
  };
  return {[=](int round) { pattern.fill(input.get(), round); }, call,
          [=](int round) { pattern.check(output.get(), round); }};
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const auto maximize = [](std::span<double> values) {
    MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  };
  bench::Ranks ranks{.barrier = [] { MPI_Barrier(MPI_COMM_WORLD); }, .maximize = maximize};
  MPI_Comm_rank(MPI_COMM_WORLD, &ranks.own);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks.count);
  const Operation operation = bench::operations.at(argv[1]);
  for (const char* size : std::span(argv, argc).subspan(3)) {
    const std::size_t bytes = std::stoul(size);
    const auto times =
        bench::time_calls(ranks, trial_of(operation, ranks, {operation, ranks, bytes}), std::stod(argv[2]));
    if (ranks.own == 0) bench::print_line(bytes, times);
  }
  MPI_Finalize();
}
