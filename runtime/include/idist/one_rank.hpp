// Work that one rank does for all.
#pragma once

#include <functional>
#include <idist/group.hpp>
#include <optional>
#include <type_traits>
#include <utility>

#pragma GCC visibility push(default)
namespace idist {

namespace detail {
void one_rank_only(const std::function<void()>& fn, int rank, bool with_barrier, const Group& group);
void one_rank_first(const std::function<void()>& fn, int rank, bool local, const Group& group);
}  // namespace detail

/// Calls `fn` on `rank` alone, and returns its result, if it has one, in a std::optional that is empty elsewhere.
/// With a barrier the others wait for it, and throw CommunicationError if it throws.
template <std::invocable Fn>
auto one_rank_only(Fn&& fn, int rank = 0, bool with_barrier = false, const Group& group = {}) {
  using Result = std::decay_t<std::invoke_result_t<Fn>>;
  if constexpr (std::is_void_v<Result>) {
    detail::one_rank_only([&] { fn(); }, rank, with_barrier, group);
  } else {
    std::optional<Result> result;
    detail::one_rank_only([&] { result.emplace(fn()); }, rank, with_barrier, group);
    return result;
  }
}

/// Calls `fn` on `rank`, then on all the others, and returns its result. With `local`, `rank` is a local rank, so
/// one process of each node goes first. If one of those throws, the others throw CommunicationError instead.
template <std::invocable Fn>
auto one_rank_first(Fn&& fn, int rank = 0, bool local = false, const Group& group = {}) {
  using Result = std::decay_t<std::invoke_result_t<Fn>>;
  if constexpr (std::is_void_v<Result>) {
    detail::one_rank_first([&] { fn(); }, rank, local, group);
  } else {
    std::optional<Result> result;
    detail::one_rank_first([&] { result.emplace(fn()); }, rank, local, group);
    return Result(std::move(*result));
  }
}

}  // namespace idist
#pragma GCC visibility pop
