#include "runtime/backends/load_module.hpp"
#include "runtime/backends/xla/module.hpp"

namespace idist::detail {

const XlaModule& xla_module() {
  if constexpr (!IDIST_HAS_XLA) {
    throw Error(
        "idist was built without torch_xla; run 'pip install torch==2.9.0 torch_xla==2.9.0', and build idist again "
        "against that torch");
  }
  static const XlaModule* const loaded = [] {
    const auto* module = static_cast<const XlaModule*>(load_module("libidist_xla.so", "idist_xla_module", "XLA"));
    module->import_package();
    return module;
  }();
  return *loaded;
}

}  // namespace idist::detail
