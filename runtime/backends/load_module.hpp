// Backends that are loaded on demand, from beside this library.
#pragma once

#include <dlfcn.h>

#include <filesystem>
#include <idist/error.hpp>
#include <string>

namespace idist::detail {

// Returns the address of `symbol` in `file`. Throws Error, which says that `what` cannot be loaded.
inline const void* load_module(const char* file, const char* symbol, const char* what) {
  Dl_info self{};
  ::dladdr(reinterpret_cast<void*>(&load_module), &self);
  const auto path = std::filesystem::path(self.dli_fname).replace_filename(file);
  // Open MPI's plug-ins and Python's extensions look for the symbols of libmpi and libpython in the global scope.
  void* library = ::dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  const void* found = library ? ::dlsym(library, symbol) : nullptr;
  if (!found) throw Error(std::string(what) + " cannot be loaded: " + ::dlerror());
  return found;
}

}  // namespace idist::detail
