// Spawns two workers, and uses both libraries and what their headers bring along.
#include <idist/idist.hpp>
#include <idist/training/logger.hpp>

int main() {
  idist::Parallel({.nproc_per_node = 2}).run([](int /*local_rank*/) {
    const int sum = idist::all_reduce(idist::get_rank() + 1);
    idist::setup_logger("outside", {.pattern = "%v"})->info("{} ranks sum to {}", idist::get_world_size(), sum);
  });
}
