// The process's one context, and the calls of <idist/context.hpp> that make, end and query it.
#include <unistd.h>

#include <array>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <future>
#include <idist/context.hpp>
#include <idist/error.hpp>
#include <iostream>
#include <utility>

#include "runtime/backends/xla/module.hpp"
#include "runtime/bootstrap/job.hpp"
#include "runtime/bootstrap/spawning.hpp"
#include "runtime/collectives/lazy_device.hpp"
#include "runtime/supervision/failure.hpp"
#include "runtime/supervision/progress.hpp"
#include "runtime/supervision/stop_request.hpp"

namespace idist {
namespace detail {
namespace {

struct ProcessContext {
  std::unique_ptr<Job> job;
  // Not destroyed, for the reason below, and kept here so that no leak checker fails the program for it.
  std::unique_ptr<Job> left_at_exit;
  pid_t owner = 0;      // 0 until the first job
  pid_t concluder = 0;  // the same, or the process that has worked in the background with no job
  std::optional<int> local_rank;
  Job alone;
};

// Never destroyed: by the time of static destructors, a backend's libraries and the other ranks may be gone.
ProcessContext& context() {
  static ProcessContext& instance = *new ProcessContext;
  return instance;
}

Job& job() { return context().job ? *context().job : context().alone; }

void run_at_exit(const std::function<void()>& step) try {
  // This thread's thread_local objects, LibTorch's among them, have been destroyed.
  std::async(std::launch::async, step).get();
} catch (...) {
  record_failure(std::current_exception());
  std::cout.flush();
  std::cerr << "idist: at exit: " + describe_exception(std::current_exception()) + "\n";
  std::fflush(nullptr);
  std::_Exit(1);
}

bool ends_in_order(int status) { return status == 0 || exits_on_request(status); }

void conclude_on_exit(int status, void* /*argument*/) {
  if (context().concluder != ::getpid()) return;
  if (const auto hook = std::exchange(before_exit(), nullptr)) run_at_exit([&] { hook(status); });
  if (!context().job || ends_in_order(status)) run_at_exit([] { job().conclude(/*is_exiting=*/true); });
}

// LibTorch makes static objects as they are first used, and exit() destroys those before it comes to an older handler.
// But it begins with its thread's thread_local objects, and a handler that one of them registers is the newest.
void conclude_before_statics_end() {
  struct Registrar {
    ~Registrar() { ::on_exit(conclude_on_exit, nullptr); }
  };
  thread_local const Registrar registrar;
  context().concluder = ::getpid();
  ::on_exit(conclude_on_exit, nullptr);  // for an exit() on another thread
}

// Each context registers this anew, so that it runs before the exit handlers of whatever that context has loaded. The
// program's later handlers and static objects still find the context.
void finalize_on_exit(int status, void* /*argument*/) {
  if (!context().job || context().owner != ::getpid()) return;
  if (!ends_in_order(status)) return job().backends().give_up();
  context().left_at_exit = std::move(context().job);
  run_at_exit([] { context().left_at_exit->leave(/*is_exiting=*/true); });
}

void begin_job(const char* call, const std::function<std::unique_ptr<Job>(const Variables&)>& join) {
  if (context().job) throw Error(std::string(call) + " was called while a context exists; call finalize() first");
  record_uncaught_exceptions();
  const Variables none = [](const char*) { return std::nullopt; };
  publish_new_context();
  const PublishedWait published(nullptr, {{.verb = Verb::Initialize}});
  context().job = join(is_before_its_spawn() ? none : environment_variable);
  publish_joined();
  context().owner = ::getpid();
  ::on_exit(finalize_on_exit, nullptr);
  conclude_before_statics_end();
}

std::unique_ptr<Job> end_job() {
  context().local_rank.reset();
  return std::move(context().job);
}

bool is_mismatch(const std::exception_ptr& error) try { std::rethrow_exception(error); } catch (const Error& thrown) {
  return dynamic_cast<const MismatchError*>(&thrown) != nullptr;
}

}  // namespace

void adopt_job(int rank, int size, Channels channels) {
  begin_job("sync", [&](const Variables& variables) {
    return std::make_unique<Job>(read_placement(variables, rank, size), std::move(channels), context().local_rank);
  });
}

void abandon_job() {
  if (const auto leaving = end_job()) leaving->abandon();
}

Group side_group(const Group& group) {
  // A process with no context has no finalize() that would wait for the background.
  if (!context().job) conclude_before_statics_end();
  return Access::group(job().side_group(*Access::communicator(group)));
}

std::function<void(int)>& before_exit() {
  static auto& hook = *new std::function<void(int)>;
  return hook;
}

int size_of_unjoined_job() try {
  return context().owner != 0 || is_before_its_spawn() ? 1 : read_placement(environment_variable, {}, {}).size;
} catch (const Error&) {
  return 1;
}

std::uint64_t lazy_random_state() { return xla_module().random_state(); }
void set_lazy_random_state(std::uint64_t state) { xla_module().set_random_state(state); }

void copy_lazy_gradients(const at::TensorBase& leaf) {
  if (is_lazy(leaf.device())) xla_module().copy_gradients_of(leaf);
}

const std::shared_ptr<Communicator>& Access::communicator(const Group& group) {
  return group.communicator_ ? group.communicator_ : job().world();
}

}  // namespace detail

using namespace detail;

void initialize(std::string_view backend, const InitOptions& options) {
  begin_job("initialize", [&](const Variables& variables) {
    return std::make_unique<Job>(backend, options, variables, context().local_rank);
  });
}

void finalize() {
  const auto leaving = end_job();
  if (!leaving) return;
  // The caller has had the exception for a lost peer already, and may be cleaning up after that.
  if (const auto failure = leaving->world()->failure(); failure && !is_mismatch(failure)) return leaving->abandon();
  leaving->leave(/*is_exiting=*/false);
}

bool is_initialized() { return context().job != nullptr; }

const std::vector<int>& Group::ranks() const { return Access::communicator(*this)->ranks(); }
int Group::size() const { return Access::communicator(*this)->size(); }
int Group::rank() const { return Access::communicator(*this)->rank(); }

Group new_group(std::vector<int> ranks) { return new_group(std::move(ranks), {}); }

Group new_group(std::vector<int> ranks, const GroupOptions& options) {
  return Access::group(job().new_group(std::move(ranks), options));
}

int get_rank(const Group& group) { return group.rank(); }
int get_world_size(const Group& group) { return group.size(); }
int get_local_rank() { return context().local_rank.value_or(job().layout().local_rank); }
int get_nproc_per_node() { return job().layout().local_size; }
int get_node_rank() { return job().layout().node_rank; }
int get_nnodes() { return job().layout().node_count; }

void set_local_rank(int local_rank) {
  if (local_rank < 0) throw Error("set_local_rank was given " + std::to_string(local_rank) + ", which is negative");
  context().local_rank = local_rank;
}

std::string hostname() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

c10::Device device() { return job().backends().device(); }

void mark_step() {
  if (is_lazy(device())) xla_module().mark_step();
}

std::string backend() { return job().backends().name(); }

std::string backend(const Group& group) {
  const Communicator& members = *Access::communicator(group);
  if (members.is_local()) return "serial";
  return members.channel(static_cast<bool>(members.channels().device)).capabilities().name;
}

std::string model_name() { return job().backends().model_name(); }

void show_config(std::ostream& out) {
  out << c10::str("idist: backend ", backend(), " (", model_name(), "), rank ", get_rank(), " of ", get_world_size(),
                  ", local rank ", get_local_rank(), " of ", get_nproc_per_node(), ", node ", get_node_rank(), " of ",
                  get_nnodes(), " (", hostname(), "), device ", device().str(), "\n")
      << std::flush;
}

void show_config() { show_config(std::cerr); }

}  // namespace idist
