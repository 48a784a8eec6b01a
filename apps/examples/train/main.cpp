// Trains an image classifier, alone or under any launcher. See docs/reference/train-example.md.
#include <c10/util/Exception.h>
#include <sysexits.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <idist/error.hpp>
#include <idist/parallel.hpp>

#include "apps/examples/train/config.hpp"
#include "apps/examples/train/training.hpp"

int main(int argc, char** argv) {
  const auto parsed = train::parse_arguments(argc, argv);
  if (const int* exit_code = std::get_if<int>(&parsed)) return *exit_code;
  const auto& config = std::get<train::Config>(parsed);

  try {
    idist::Parallel(config.parallel).run([&](int /*local_rank*/) {
      // Workers that this program has spawned never return to main.
      if (train::run(config) == train::Outcome::stopped) std::exit(EX_TEMPFAIL);
    });
    return 0;
  } catch (const idist::SpawnError& error) {
    if (error.exit_code() == EX_TEMPFAIL) return EX_TEMPFAIL;
    std::fprintf(stderr, "train: %s\n", error.what());
  } catch (const c10::Error& error) {
    std::fprintf(stderr, "train: %s\n", error.what_without_backtrace());
  } catch (const std::exception& error) {
    std::fprintf(stderr, "train: %s\n", error.what());
  }
  return 1;
}
