// Communication of values: numbers, which arrive exactly and keep their type; text of any bytes, which arrives as
// std::string; and any type that converts to and from nlohmann::json. Results come back as return values.
#pragma once

#include <idist/collectives.hpp>
#include <idist/detail/encoding.hpp>
#include <idist/messages.hpp>
#include <optional>
#include <vector>

#pragma GCC visibility push(default)
namespace idist {

/// Returns the reduction of all ranks' numbers.
template <detail::Number T>
T all_reduce(T number, Reduction op = Op::Sum, const Group& group = {}) {
  return detail::decode<T>(all_reduce(detail::encode(number), op, group));
}
template <detail::Number T>
T all_reduce(T number, const Group& group) {
  return all_reduce(number, Op::Sum, group);
}

/// Returns the reduction on `dst`, and `number` elsewhere.
template <detail::Number T>
T reduce(T number, int dst = 0, Reduction op = Op::Sum, const Group& group = {}) {
  return detail::decode<T>(reduce(detail::encode(number), dst, op, group));
}

/// Takes one number per member, and returns the reduction of those meant for this one. Outside the group: the first.
template <detail::Number T>
T reduce_scatter(const std::vector<T>& numbers, Reduction op = Op::Sum, const Group& group = {}) {
  if (!group.is_member()) return numbers.empty() ? T{} : numbers.front();
  return detail::decode<T>(detail::reduce_scatter_numbers(detail::encode_each(numbers), op, group));
}

/// Returns the value of `src`. Only the type of what receivers pass matters.
template <detail::Value T>
detail::Owned<T> broadcast(const T& value, int src = 0, const Group& group = {}) {
  return detail::decode<detail::Owned<T>>(
      detail::broadcast_value(detail::type_of<T>, detail::encode(value), src, group));
}

/// The same for receivers that have nothing to pass. Outside the group, nothing gives a default value.
template <class T>
  requires detail::Value<T> || std::same_as<T, at::Tensor>
detail::Owned<T> broadcast(const std::optional<T>& value, int src = 0, const Group& group = {}) {
  if constexpr (std::same_as<T, at::Tensor>) {
    return broadcast(value.value_or(at::Tensor()), src, group);
  } else {
    if (value) return broadcast(*value, src, group);
    if (!group.is_member()) return {};
    return detail::decode<detail::Owned<T>>(detail::broadcast_value(detail::type_of<T>, {}, src, group));
  }
}

/// Returns every member's value, in rank order.
template <detail::Value T>
std::vector<detail::Owned<T>> all_gather(const T& value, const Group& group = {}) {
  return detail::decode_each<detail::Owned<T>>(
      detail::gather_values(detail::type_of<T>, detail::encode(value), std::nullopt, group));
}

/// Returns every member's value on `dst`, and an empty vector on the other members.
template <detail::Value T>
std::vector<detail::Owned<T>> gather(const T& value, int dst = 0, const Group& group = {}) {
  return detail::decode_each<detail::Owned<T>>(
      detail::gather_values(detail::type_of<T>, detail::encode(value), dst, group));
}

/// Returns this member's entry in the `values` of `src`. Receivers may pass none. Outside the group: the first.
template <detail::Value T>
detail::Owned<T> scatter(const std::vector<T>& values, int src = 0, const Group& group = {}) {
  using Result = detail::Owned<T>;
  if (!group.is_member()) return values.empty() ? Result() : Result(values.front());
  return detail::decode<Result>(detail::scatter_values(detail::type_of<T>, detail::encode_each(values), src, group));
}

/// Sends values[i] to the i-th member, and returns what each member sent here.
template <detail::Value T>
std::vector<detail::Owned<T>> all_to_all(const std::vector<T>& values, const Group& group = {}) {
  return detail::decode_each<detail::Owned<T>>(
      detail::all_to_all_values(detail::type_of<T>, detail::encode_each(values), group));
}

/// Sends a value to a recv of the same type.
template <detail::Value T>
void send(const T& value, int dst, int tag = 0, const Group& group = {}) {
  detail::send_value(detail::type_of<T>, detail::encode(value), dst, tag, group);
}

/// Assigns the value received to `value`. Returns the sender, or -1 outside the group.
template <detail::Value T>
  requires std::same_as<T, detail::Owned<T>>
int recv(T& value, int src = any_rank, int tag = 0, const Group& group = {}) {
  if (!group.is_member()) return -1;
  const auto [encoded, sender] = detail::recv_value(detail::type_of<T>, src, tag, group);
  value = detail::decode<T>(encoded);
  return sender;
}

}  // namespace idist
#pragma GCC visibility pop
