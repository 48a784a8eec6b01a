// Lets nn::Module::to() move a module to the XLA device and back.
//
// It moves each parameter with set_data(), since the module's members and any optimizer refer to the same TensorImpl.
// LibTorch refuses that for XLA, whose tensors are of a subclass. So the parameter becomes a stand-in: it keeps its
// identity, its gradient and its hooks, has the XLA tensor's shape and device, and is replaced by that tensor in the
// arguments of every operation.
#pragma once

namespace idist::detail::xla {

// Call it once, before other threads use tensors.
void let_modules_move();

}  // namespace idist::detail::xla
