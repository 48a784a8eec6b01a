// The objects of one type that exist in this process, in the order of their making. Safe from any thread.
#pragma once

#include <mutex>
#include <vector>

namespace idist::detail {

template <class T>
class Living {
 public:
  static void add(T* object) {
    const std::scoped_lock lock(instance().mutex_);
    instance().objects_.push_back(object);
  }
  static void remove(T* object) {
    const std::scoped_lock lock(instance().mutex_);
    std::erase(instance().objects_, object);
  }
  static std::vector<T*> all() {
    const std::scoped_lock lock(instance().mutex_);
    return instance().objects_;
  }
  // Holds off the destruction of the objects while `visit` looks at each.
  static void each(const auto& visit) {
    const std::scoped_lock lock(instance().mutex_);
    for (T* object : instance().objects_) visit(*object);
  }

 private:
  // Never destroyed, since the objects may be static too.
  static Living& instance() {
    static Living& only = *new Living;
    return only;
  }

  std::mutex mutex_;
  std::vector<T*> objects_;
};

}  // namespace idist::detail
