// One rank of a Gloo job that has the PeerWatch of a job on GPUs. It is held up, as by a GPU, until the file `go`
// exists.
#include <unistd.h>

#include <idist/context.hpp>
#include <idist/supervision.hpp>
#include <iostream>

#include "runtime/collectives/peer_watch.hpp"

int main() {
  idist::initialize("gloo");
  idist::detail::PeerWatch watch;
  watch.watch(*idist::detail::Access::communicator({}));
  idist::stop_requested();
  for (int round = 0; ::access("go", F_OK) != 0; ++round) {
    if (round % 100 == 0) std::cout << "held up\n" << std::flush;
    ::usleep(10'000);
  }
  const bool stops = idist::stop_requested();
  watch.stop();
  return stops ? 75 : 0;
}
