#include "runtime/bootstrap/backend_choice.hpp"

#include <ATen/Context.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <array>
#include <idist/error.hpp>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "runtime/backends/cpu/backend.hpp"
#include "runtime/backends/errors.hpp"
#include "runtime/backends/gloo/gloo.hpp"
#include "runtime/backends/nccl/nccl.hpp"
#include "runtime/backends/xla/module.hpp"
#include "runtime/base/variables.hpp"
#include "runtime/bootstrap/gpu_sharing.hpp"
#include "runtime/supervision/failure.hpp"
#include "runtime/supervision/warning.hpp"

namespace idist {
namespace detail {
namespace {

using c10::impl::VirtualGuardImpl;

constexpr std::array<std::string_view, 6> backend_names = {"gloo", "nccl", "mpi", "shm", "horovod", "xla-tpu"};

int gpu_count() {
  const c10::DeviceType type = nccl_capabilities.device;
  return c10::impl::hasDeviceGuardImpl(type) ? VirtualGuardImpl(type).deviceCount() : 0;
}

c10::Device select_gpu(int local_rank) {
  const int gpus = gpu_count();
  // A launcher may show each worker only its own GPU.
  const int index = gpus == 1 && environment_variable(visible_gpus_variable) ? 0 : local_rank;
  if (index >= gpus) {
    throw Error("local rank " + std::to_string(local_rank) + " has no GPU of its own: " + hostname() + " has " +
                std::to_string(gpus) + "; start fewer workers per node, or choose gloo");
  }
  const c10::Device device(nccl_capabilities.device, static_cast<c10::DeviceIndex>(index));
  at::globalContext().lazyInitDevice(device.type());
  VirtualGuardImpl(device.type()).setDevice(device);
  return device;
}

template <class Connect>
auto connecting(const char* call, const Connect& connect) try {
  return connect();
} catch (const Error&) {
  throw;
} catch (const std::exception& error) {
  throw CommunicationError(std::string(call) + " could not connect the ranks: " + summary_of(error));
}

Channel connect_mpi(const char* call, const std::vector<int>& ranks, std::chrono::milliseconds timeout) {
  return connecting(call, [&] { return Channel(mpi_module().make_backend(ranks, timeout), mpi_capabilities); });
}

}  // namespace

Backends::Kind Backends::kind_of(std::string_view name) {
  if (name == "horovod") name = gpu_count() > 0 ? "nccl" : "shm";
  if (name == "gloo") return Kind::Gloo;
  if (name == "shm") return Kind::Shm;
  if (name == "mpi") {
    mpi_module();
    return Kind::Mpi;
  }
  if (name == "nccl") {
    if (!nccl.make) throw Error("idist was built without NCCL; build it against a LibTorch with CUDA, or choose gloo");
    if (gpu_count() > 0) return Kind::Nccl;
    throw Error(c10::str("there is no GPU on ", hostname(), "; check the driver and ", visible_gpus_variable,
                         ", or choose gloo"));
  }
  if (name == "xla-tpu") {
    xla_module();
    return Kind::Shm;
  }
  throw Error("there is no such backend; the names are auto, " + c10::Join(", ", backend_names));
}

Backends::Backends(std::string_view asked, int world_size, std::chrono::milliseconds timeout) : timeout_(timeout) {
  const auto from_environment = asked == "auto" ? environment_variable("IDIST_BACKEND") : std::nullopt;
  const std::string wanted = from_environment.value_or(std::string(asked));
  if (nccl.other_platform && (wanted == "auto" || wanted == "horovod")) {
    warn(c10::str("this LibTorch is built for ", nccl.other_platform,
                  ", whose GPUs idist cannot use, so it runs on the CPU; choose the backend shm if you mean that"));
  }
  if (wanted == "auto" && world_size == 1) return;
  name_ = wanted != "auto" ? wanted : gpu_count() > 0 ? "nccl" : "shm";
  try {
    kind_ = kind_of(name_);
  } catch (const Error& error) {
    throw Error("cannot use backend '" + name_ + (from_environment ? "', which IDIST_BACKEND names: " : "': ") +
                error.what());
  }
  if (kind_ == Kind::Shm) shared_memory_ = wanted == "shm" ? SharedMemoryUse::Required : SharedMemoryUse::Preferred;
}

std::string Backends::model_name() const {
  if (kind_ == Kind::None) return "serial";
  return name_ == "horovod" ? "horovod-dist" : name_ == "xla-tpu" ? "xla-dist" : "native-dist";
}

Channels Backends::join(Placement& placement, const std::string& init_method, const Variables& variables) {
  if (kind_ == Kind::Mpi) {
    if (parse_init_method(init_method)) throw Error("MPI finds the ranks by itself; leave init_method out");
    Channels channels{.host = join_mpi(placement, timeout_)};
    placement_ = placement;
    return channels;
  }
  const BootstrapMethod method = choose_bootstrap_method(init_method, placement, variables);
  if (!placement.is_stated && variables(variables::master_addr)) {
    notify("MASTER_ADDR is set but RANK and WORLD_SIZE are not, so this process runs alone");
  }
  if (kind_ == Kind::None) return {};
  Channels channels;
  const auto connect = [&](const Bootstrap& made) { channels = connect_gloo(made, 0, placement.rank, placement.size); };
  // shm starts out as gloo, which it may have to remain.
  bootstrap_ = std::make_shared<Bootstrap>(method, placement, name_ == "shm" ? "gloo" : name_, timeout_, connect);
  return channels;
}

Channels Backends::adopt(Channels channels, const Placement& placement) {
  name_ = (channels.device ? channels.device : channels.host).capabilities().name;
  kind_ = channels.device ? Kind::Nccl : Kind::Gloo;
  if (channels.store) {
    bootstrap_ = std::make_shared<Bootstrap>(*channels.store, placement);
    channels.store = to_shared(bootstrap_->store_for(0));
  }
  if (!channels.host) {
    if (!bootstrap_) throw Error("sync needs a process group that has a backend for the CPU, or a store");
    channels.host =
        connecting("sync", [&] { return connect_gloo(*bootstrap_, 0, placement.rank, placement.size).host; });
  }
  return channels;
}

void Backends::complete(Communicator& world, std::span<const SharedMemoryUse> uses, const Layout& layout) {
  agree_on_shm(world, uses);
  if (name_ == "xla-tpu") device_ = xla_module().take_device(layout.local_rank, layout.local_size);
  if (kind_ == Kind::None && gpu_count() > 0) device_ = VirtualGuardImpl(nccl_capabilities.device).getDevice();
  if (kind_ != Kind::Nccl) return;
  device_ = select_gpu(layout.local_rank);
  Channels& channels = world.channels();
  if (!channels.device && !world.has_foreign_ranks) {
    const GpuClaim own = claim_gpu(nccl.identify(device_), hostname(), environment_variable);
    require_own_gpus(world.share({{.verb = Verb::Initialize}}, own));
  }
  if (!channels.device) channels.device = connect_nccl(world);
  channels.device.memory = device_;
}

void Backends::agree_on_shm(Communicator& world, std::span<const SharedMemoryUse> uses) {
  const auto first = [&](SharedMemoryUse use) { return std::ranges::find(uses, use) - uses.begin(); };
  const bool is_refused = first(SharedMemoryUse::Refused) < world.size();
  const bool is_required = first(SharedMemoryUse::Required) < world.size();
  if (is_refused && is_required) {
    throw MismatchError(c10::str("rank ", first(SharedMemoryUse::Required), " has backend shm, but rank ",
                                 first(SharedMemoryUse::Refused), " has gloo"));
  }
  if (kind_ != Kind::Shm) return;
  if (is_required) shared_memory_ = SharedMemoryUse::Required;
  if (has_foreign_ranks() && is_required) {
    throw Error("cannot use backend 'shm': some ranks do not use idist; choose gloo");
  }
  if (!has_foreign_ranks() && !is_refused && connect_shm(world)) return;
  kind_ = Kind::Gloo;
  if (name_ == "shm") name_ = "gloo";
}

Backends Backends::for_group(const GroupOptions& options, int local_rank) const {
  Backends own = *this;
  own.timeout_ = options.timeout.value_or(timeout_);
  if (!options.backend || options.backend == "auto" || options.backend == name_) return own;
  const std::string& name = *options.backend;
  try {
    if (name != "gloo" && name != "shm" && name != "nccl") throw Error("a group has gloo, shm, nccl or the job's own");
    if (name == "shm" && has_foreign_ranks()) throw Error("some ranks do not use idist; choose gloo");
    own.kind_ = kind_of(name);
  } catch (const Error& error) {
    throw Error("new_group cannot use backend '" + name + "': " + error.what());
  }
  own.shared_memory_ = SharedMemoryUse::Required;
  if (own.kind_ == Kind::Nccl && kind_ != Kind::Nccl) own.device_ = select_gpu(local_rank);
  return own;
}

Backends Backends::for_background() const {
  Backends own = *this;
  if (kind_ != Kind::Mpi) own.kind_ = Kind::Gloo;
  return own;
}

void Backends::share_store_with(Backends& group) {
  if (bootstrap_ || group.kind_ == Kind::Mpi) return;
  const BootstrapMethod method = choose_bootstrap_method("env://", placement_, environment_variable);
  const auto meet = [&](const Bootstrap& made) {
    connect_gloo(made, 0, placement_.rank, placement_.size).host.barrier().wait();
  };
  group.bootstrap_ = bootstrap_ = std::make_shared<Bootstrap>(method, placement_, "gloo", timeout_, meet);
}

void Backends::connect(Communicator& group) const {
  Channels& channels = group.channels();
  if (kind_ == Kind::Mpi) {
    channels.host = connect_mpi("new_group", group.ranks(), timeout_);
    return;
  }
  channels =
      connecting("new_group", [&] { return connect_gloo(*bootstrap_, group.number(), group.rank(), group.size()); });
  if (kind_ == Kind::Shm) connect_shm(group);
  if (kind_ == Kind::Nccl) channels.device = connect_nccl(group);
}

Channels Backends::connect_gloo(const Bootstrap& bootstrap, int group, int rank, int size) const {
  auto gloo = make_gloo(bootstrap.store_for(group, "cpu/"), rank, size, bootstrap.network(), timeout_);
  return {.host = Channel(std::move(gloo), gloo_capabilities), .store = to_shared(bootstrap.store_for(group))};
}

// Takes the place of the group's Gloo channel. Returns false, on all members alike, if the group stays on that.
bool Backends::connect_shm(Communicator& group) const try {
  const auto [backend, direct] = connecting(
      "shm", [&] { return shm::connect(group.host().backend(), group.ranks(), bootstrap_->network(), timeout_); });
  group.channels().host = Channel(backend, shm::capabilities, direct);
  return true;
} catch (const CommunicationError&) {
  throw;
} catch (const Error& error) {
  if (shared_memory_ == SharedMemoryUse::Required) {
    throw Error(std::string("cannot use backend 'shm': ") + error.what() + "; choose gloo");
  }
  if (group.rank() == 0) notify(group.name() + " uses gloo, because " + error.what());
  return false;
}

Channel Backends::connect_nccl(const Communicator& group) const try {
  if (!nccl.make) throw Error("idist was built without NCCL, so it cannot make groups of GPUs");
  const auto record_timeout =
      [text = c10::str("an NCCL call in ", group.name(), " timed out on rank ", group.job_rank())] {
        record_failure(std::make_exception_ptr(CommunicationError(text)));
      };
  const NcclGroup members{
      std::to_string(group.number()), group.ranks(), group.rank(), device_, timeout_, record_timeout};
  const auto store =
      bootstrap_->store_for(group.number(), c10::DeviceTypeName(device_.type(), /*lower_case=*/true) + "/");
  Channel channel(nccl.make(store, members), nccl_capabilities);
  channel.memory = device_;
  return channel;
} catch (const Error&) {
  throw;
} catch (const std::exception& error) {
  std::rethrow_exception(library_error("NCCL could not connect the ranks", error));
}

void Backends::close_store() {
  if (bootstrap_) bootstrap_->close();
}

void Backends::give_up() const {
  if (kind_ == Kind::Mpi) mpi_module().give_up();
}

Channel adopt_channel(const BackendPointer& backend) {
  const std::string name = backend->getBackendName();
  // LibTorch has several implementations of NCCL's, named nccl, nccl2 and nccl-lazy.
  if (name.starts_with("nccl")) return {backend, nccl_capabilities};
  return {backend, name == "gloo" ? gloo_capabilities : name == "mpi" ? mpi_capabilities : Capabilities{name}};
}

bool mpi_fits(LauncherKind launcher) {
  return launcher == (mpi_family() == MpiFamily::OpenMpi ? LauncherKind::OpenMpi : LauncherKind::Pmi) &&
         mpi_family() != MpiFamily::None;
}

Channel join_mpi(Placement& placement, std::chrono::milliseconds timeout) {
  const std::string family = mpi_family() == MpiFamily::OpenMpi ? "Open MPI" : "MPICH";
  const std::string remedy = "; start it with the mpiexec of " + family + " or idistrun --pmi, or choose gloo";
  // MPICH would end the process.
  if (placement.launcher == LauncherKind::OpenMpi && !mpi_fits(placement.launcher)) {
    throw Error("cannot use backend 'mpi': Open MPI started this job, but idist was built with " + family + remedy);
  }
  const MpiWorld world = mpi_module().start();
  // With no launcher of its own, MPI makes each process a world of one.
  if (placement.is_stated && (world.size != placement.size || world.rank != placement.rank)) {
    throw Error(c10::str("cannot use backend 'mpi': this is rank ", placement.rank, " of ", placement.size,
                         ", but to MPI it is rank ", world.rank, " of ", world.size, remedy));
  }
  placement.rank = world.rank;
  placement.size = world.size;
  return connect_mpi("initialize", all_ranks(world.size), timeout);
}

}  // namespace detail

bool is_available(std::string_view backend) try {
  if (backend != "auto") detail::Backends::kind_of(backend);
  return true;
} catch (const Error&) {
  return false;
}

bool has_xla_support() { return is_available("xla-tpu"); }

std::vector<std::string> available_backends() {
  std::vector<std::string> names;
  for (const std::string_view name : detail::backend_names) {
    if (is_available(name)) names.emplace_back(name);
  }
  return names;
}

}  // namespace idist
