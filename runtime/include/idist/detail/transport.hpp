// What the templates of <idist/values.hpp> call: a value travels as a CPU tensor with one axis. Not part of the API.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <idist/group.hpp>
#include <idist/op.hpp>
#include <optional>
#include <utility>
#include <vector>

#pragma GCC visibility push(default)
namespace idist::detail {

enum class Encoding : std::uint8_t { Tensor, Number, Text, Json };

// What a receiver knows of a value before it arrives.
struct ValueType {
  Encoding encoding;
  at::ScalarType dtype;
};

at::Tensor copy_of(const void* data, std::size_t bytes, at::ScalarType dtype);

at::Tensor broadcast_value(ValueType type, const at::Tensor& value, int src, const Group& group);
// On every member, if there is no `dst`.
std::vector<at::Tensor> gather_values(ValueType type, const at::Tensor& value, std::optional<int> dst,
                                      const Group& group);
at::Tensor scatter_values(ValueType type, const std::vector<at::Tensor>& values, int src, const Group& group);
std::vector<at::Tensor> all_to_all_values(ValueType type, const std::vector<at::Tensor>& values, const Group& group);
at::Tensor reduce_scatter_numbers(const std::vector<at::Tensor>& numbers, Reduction op, const Group& group);
void send_value(ValueType type, const at::Tensor& value, int dst, int tag, const Group& group);
std::pair<at::Tensor, int> recv_value(ValueType type, int src, int tag, const Group& group);

}  // namespace idist::detail
#pragma GCC visibility pop
