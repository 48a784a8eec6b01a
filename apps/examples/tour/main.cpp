// A tour of the collectives. Run it alone, or as:  idistrun --nproc_per_node 3 build/bin/tour
#include <ATen/ops/arange.h>

#include <filesystem>
#include <fstream>
#include <idist/idist.hpp>
#include <iostream>
#include <random>

namespace {

// Anything that converts to JSON can be sent.
struct Report {
  int rank = 0;
  std::string host;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Report, rank, host)

void show(const std::string& what, const nlohmann::json& value) {
  std::cout << "rank " + std::to_string(idist::get_rank()) + ": " + what + " " + value.dump() + "\n" << std::flush;
}

std::vector<std::int64_t> numbers_in(const at::Tensor& tensor) {
  const at::Tensor on_cpu = tensor.cpu();
  return {on_cpu.const_data_ptr<std::int64_t>(), on_cpu.const_data_ptr<std::int64_t>() + on_cpu.numel()};
}

void tour(int /*local_rank*/) {
  const int rank = idist::get_rank();
  const int size = idist::get_world_size();

  // Rank 0 has [1,2], rank 1 has [3,4], and so on. A tensor is reduced in place.
  const at::Tensor pair = at::arange(2 * rank + 1, 2 * rank + 3).to(idist::device());
  idist::all_reduce(pair);
  show("all_reduce", numbers_in(pair));

  // Numbers, text and JSON types come back as return values.
  show("all_gather", idist::all_gather(2.0 * rank));
  show("broadcast", idist::broadcast(rank == 0 ? "hello from rank 0" : "", 0));
  const std::vector<Report> reports = idist::gather(Report{rank, idist::hostname()}, 0);
  if (rank == 0) show("gather", reports);

  // One rank of each node prepares the data while the others wait. Then they find it there.
  const auto file = std::filesystem::temp_directory_path() /
                    ("idist-tour-" + std::to_string(idist::broadcast(std::random_device()())));
  const auto load = [&] {
    if (!std::filesystem::exists(file)) std::ofstream(file) << "prepared by rank " << rank << '\n';
    std::string data;
    std::getline(std::ifstream(file), data);
    return data;
  };
  show("one_rank_first", idist::one_rank_first(load, 0, /*local=*/true));
  idist::barrier();
  if (idist::get_local_rank() == 0) std::filesystem::remove(file);

  // Each rank passes a tensor to the next, and is free to compute while it travels.
  if (size > 1) {
    const at::Tensor incoming = at::arange(1);
    const idist::Work sending = idist::isend(at::arange(rank, rank + 1), (rank + 1) % size);
    idist::recv(incoming, (rank + size - 1) % size);
    sending.wait();
    show("recv", numbers_in(incoming));
  }

  // Every rank makes a group, and only its members take part in its calls.
  std::vector<int> even;
  for (int member = 0; member < size; member += 2) even.push_back(member);
  const idist::Group group = idist::new_group(even);
  if (group.is_member()) show("highest even rank", idist::all_reduce(rank, idist::Op::Max, group));
}

}  // namespace

int main() try { idist::Parallel().run(tour); } catch (const std::exception& error) {
  std::cerr << "tour: " + std::string(error.what()) + "\n";
  return 1;
}
