// Every rank runs every selected test, in one order, within one job of four ranks.
#include <catch2/catch_session.hpp>
#include <idist/parallel.hpp>
#include <stdexcept>

#include "tests/training/scenarios.hpp"

int main(int argc, char** argv) {
  if (argc > 2 && argv[1] == std::string_view("scenario")) return run_scenario({argv + 2, argv + argc});
  Catch::Session session;
  session.configData().runOrder = Catch::TestRunOrder::Declared;
  // After a failure on one rank the others would wait for it.
  session.configData().abortAfter = 1;
  if (const int failure = session.applyCommandLine(argc, argv)) return failure;
  idist::Parallel({.timeout = std::chrono::minutes(3)}).run([&](int) {
    if (session.run() != 0) throw std::runtime_error("a test failed");
  });
}
