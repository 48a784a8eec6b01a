// The calls of XlaModule, in torch_xla's terms. Operations on tensors need none: the package registers its kernels with
// LibTorch's dispatcher.
#include "runtime/backends/xla/python.hpp"  // Python.h must come first

// The rest.
#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <future>
#include <idist/error.hpp>

#include "runtime/backends/xla/gradient_copy.hpp"
#include "runtime/backends/xla/module.hpp"
#include "runtime/backends/xla/stand_ins.hpp"

namespace idist::detail::xla {
namespace {

constexpr const char* xla_model = "torch_xla.core.xla_model";

void import_package() {
  // Python's signal module takes Ctrl-C as it is imported, and would keep it until Python next runs.
  struct sigaction interrupt{};
  ::sigaction(SIGINT, nullptr, &interrupt);
  const auto restore = c10::make_scope_exit([&] { ::sigaction(SIGINT, &interrupt, nullptr); });
  const Python python;
  try {
    python.import(xla_model);
  } catch (const Error& error) {
    throw Error(std::string("torch_xla cannot be imported (") + error.what() +
                "); run '" IDIST_PYTHON " -m pip install torch_xla==" IDIST_XLA_VERSION "'");
  }
}

// torch_xla's exit handler waits for the device, whose threads would otherwise run into static destructors.
void run_exit_handlers() {
  static const pid_t owner = ::getpid();
  const auto run = [] {
    // This thread's thread_local objects, LibTorch's among them, have been destroyed.
    if (::getpid() == owner) std::async(std::launch::async, [] { Python().call("atexit", "_run_exitfuncs"); }).wait();
  };
  std::atexit(run);
}

c10::Device take_device(int local_rank, int local_size) {
  static const c10::Device device = [&] {
    const Python python;
    // As torch_xla does for each worker of torchrun.
    constexpr const char* pjrt = "torch_xla._internal.pjrt";
    if (local_size > 1) python.call(pjrt, "initialize_multiprocess", "ii", local_rank, local_size);
    if (local_size == 1) python.call(pjrt, "initialize_singleprocess");
    const c10::Device taken(python.text_of(python.call("torch_xla", "device")));
    let_modules_move();
    run_exit_handlers();
    return taken;
  }();
  return device;
}

std::uint64_t random_state() {
  const Python python;
  return PyLong_AsUnsignedLongLongMask(python.call(xla_model, "get_rng_state").get());
}

void set_random_state(std::uint64_t state) {
  Python().call(xla_model, "set_rng_state", "K", static_cast<unsigned long long>(state));
}

// torch_xla draws a new seed at each mark. A resumed run has other marks than the unbroken one, so that is undone.
void mark_step() {
  const std::uint64_t state = random_state();
  Python().call("torch_xla", "sync");
  set_random_state(state);
}

}  // namespace
}  // namespace idist::detail::xla

const idist::detail::XlaModule idist_xla_module = {
    idist::detail::xla::import_package, idist::detail::xla::take_device,      idist::detail::xla::mark_step,
    idist::detail::xla::random_state,   idist::detail::xla::set_random_state, idist::detail::xla::copy_gradients_of};
