#include <dlfcn.h>

#include <filesystem>
#include <idist/error.hpp>

#include "runtime/backends/mpi/module.hpp"

namespace idist::detail {

MpiFamily mpi_family() { return MpiFamily::IDIST_MPI_FAMILY; }

const MpiModule& mpi_module() {
  if (mpi_family() == MpiFamily::None) throw Error("idist was built without MPI; build it again where CMake finds one");
  static const MpiModule* const loaded = [] {
    Dl_info self{};
    ::dladdr(reinterpret_cast<void*>(&mpi_family), &self);
    const auto path = std::filesystem::path(self.dli_fname).replace_filename("libidist_mpi.so");
    // Open MPI's own plug-ins look for libmpi's symbols in the global scope.
    void* library = ::dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
    void* symbol = library ? ::dlsym(library, "idist_mpi_module") : nullptr;
    if (!symbol) throw Error(std::string("MPI cannot be loaded: ") + ::dlerror());
    return static_cast<const MpiModule*>(symbol);
  }();
  return *loaded;
}

}  // namespace idist::detail
