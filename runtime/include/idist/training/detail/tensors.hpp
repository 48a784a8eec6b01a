// Finding the tensors in a batch, or in a model's inputs and outputs. Not part of the API.
#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>
#include <ranges>
#include <tuple>
#include <type_traits>
#include <vector>

#pragma GCC visibility push(default)
namespace idist::detail {

template <class T>
void collect_tensors(T& value, std::vector<at::Tensor*>& found) {
  if constexpr (std::same_as<T, at::Tensor>) {
    if (value.defined()) found.push_back(&value);
  } else if constexpr (std::is_const_v<T>) {
    return;
  } else if constexpr (requires { value.tensors(); }) {
    auto members = value.tensors();
    collect_tensors(members, found);
  } else if constexpr (std::ranges::range<T>) {
    // JSON values and paths are ranges of themselves.
    if constexpr (!std::same_as<std::ranges::range_value_t<T>, T>) {
      for (auto&& element : value) collect_tensors(element, found);
    }
  } else if constexpr (requires { std::tuple_size<T>::value; }) {
    std::apply([&](auto&... element) { (collect_tensors(element, found), ...); }, value);
  } else if constexpr (requires { value.has_value(), *value; }) {
    if (value) collect_tensors(*value, found);
  } else if constexpr (requires { typename T::DataType; }) {
    collect_tensors(value.data, found);
    if constexpr (requires { value.target; }) collect_tensors(value.target, found);
  }
}

// Looks into ranges, tuples, optionals, torch::data::Example, and structs whose tensors() returns a std::tie.
template <class T>
std::vector<at::Tensor*> tensors_in(T& value) {
  std::vector<at::Tensor*> found;
  collect_tensors(value, found);
  return found;
}

}  // namespace idist::detail
#pragma GCC visibility pop
