#include "runtime/bootstrap/backend_choice.hpp"

#include <array>
#include <idist/context.hpp>
#include <idist/error.hpp>

#include "runtime/backends/nccl/nccl.hpp"
#include "runtime/collectives/channel.hpp"

namespace idist {
namespace detail {
namespace {

constexpr std::array<std::string_view, 5> backend_names = {"gloo", "nccl", "mpi", "shm", "horovod"};

Transport checked(Transport transport) {
  if (transport == Transport::Mpi) mpi_module();
  if (transport == Transport::Nccl && !make_nccl) {
    throw Error("idist was built without NCCL; build it against a LibTorch with CUDA, or choose gloo");
  }
  if (transport == Transport::Nccl && gpu_count() == 0) {
    throw Error("there is no GPU on " + hostname() + "; check the driver and CUDA_VISIBLE_DEVICES, or choose gloo");
  }
  return transport;
}

Transport transport_of(std::string_view name) {
  if (name == "gloo") return Transport::Gloo;
  if (name == "shm") return Transport::Shm;
  if (name == "nccl") return checked(Transport::Nccl);
  if (name == "mpi") return checked(Transport::Mpi);
  if (name == "horovod") return checked(gpu_count() > 0 ? Transport::Nccl : Transport::Shm);
  if (name == "xla-tpu")
    throw Error("LibTorch has no XLA device for C++; run torch_xla workers in Python under idistrun");
  std::string known = "auto";
  for (const std::string_view one : backend_names) known.append(", ").append(one);
  throw Error("there is no such backend; the names are " + known);
}

}  // namespace

BackendChoice choose_backend(std::string_view asked, int world_size) {
  const auto from_environment = asked == "auto" ? environment_variable("IDIST_BACKEND") : std::nullopt;
  std::string name = from_environment.value_or(std::string(asked));
  if (name == "auto" && world_size == 1) return {};
  const bool may_use_gloo = name != "shm";
  if (name == "auto") name = gpu_count() > 0 ? "nccl" : "shm";
  try {
    return {name, transport_of(name), may_use_gloo};
  } catch (const Error& error) {
    throw Error("cannot use backend '" + name + (from_environment ? "', which IDIST_BACKEND names: " : "': ") +
                error.what());
  }
}

bool mpi_fits(Launcher launcher) {
  return launcher == (mpi_family() == MpiFamily::OpenMpi ? Launcher::OpenMpi : Launcher::Pmi) &&
         mpi_family() != MpiFamily::None;
}

MpiWorld join_mpi(const Placement& placement) {
  const std::string family = mpi_family() == MpiFamily::OpenMpi ? "Open MPI" : "MPICH";
  const std::string remedy =
      "; start it with the mpiexec of " + family + (family == "MPICH" ? " or idistrun --pmi" : "") + ", or choose gloo";
  // MPICH would end the process.
  if (placement.launcher == Launcher::OpenMpi && !mpi_fits(placement.launcher)) {
    throw Error("cannot use backend 'mpi': Open MPI started this job, but idist was built with " + family + remedy);
  }
  const MpiWorld world = mpi_module().start();
  // With no launcher of its own, MPI makes each process a world of one.
  if (placement.is_stated && (world.size != placement.size || world.rank != placement.rank)) {
    throw Error("cannot use backend 'mpi': this is rank " + std::to_string(placement.rank) + " of " +
                std::to_string(placement.size) + ", but to MPI it is rank " + std::to_string(world.rank) + " of " +
                std::to_string(world.size) + remedy);
  }
  return world;
}

}  // namespace detail

bool is_available(std::string_view backend) {
  try {
    if (backend != "auto") detail::transport_of(backend);
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::vector<std::string> available_backends() {
  std::vector<std::string> names;
  for (const std::string_view name : detail::backend_names) {
    if (is_available(name)) names.emplace_back(name);
  }
  return names;
}

}  // namespace idist
