// c10d's types by name only, for the many files that can do without its costly headers.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <memory>

namespace c10d {
class Backend;
class ProcessGroup;
class Store;
class Work;
}  // namespace c10d

namespace idist::detail {

using BackendPointer = c10::intrusive_ptr<c10d::Backend>;
using WorkPointer = c10::intrusive_ptr<c10d::Work>;

// An intrusive_ptr can only be copied where its type is complete.
template <class T>
std::shared_ptr<T> to_shared(c10::intrusive_ptr<T> pointer) {
  T* target = pointer.get();
  return {target, [owner = std::move(pointer)](T*) {}};
}

}  // namespace idist::detail
