#include "runtime/collectives/buffers.hpp"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <cstring>
#include <idist/error.hpp>
#include <utility>

#include "runtime/backends/call.hpp"
#include "runtime/backends/plain.hpp"

namespace idist::detail {
namespace {

bool is_plain_on(const at::Tensor& tensor, c10::Device device) { return tensor.device() == device && is_plain(tensor); }

}  // namespace

void require_readable(const at::Tensor& tensor, const char* call) {
  if (!tensor.defined()) throw Error(std::string(call) + " was given an undefined tensor");
  if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized() || tensor.is_meta()) {
    throw Error(std::string(call) + " takes dense tensors, not " + tensor.toString() + "; convert it first");
  }
}

void require_writable(const at::Tensor& tensor, const char* call) {
  require_readable(tensor, call);
  if (tensor.numel() > 0 && at::has_internal_overlap(tensor) == at::MemOverlap::Yes) {
    throw Error(std::string(call) + " cannot write to an expanded tensor, whose elements share memory; clone() it");
  }
}

void require_shares(const at::Tensor& tensor, int shares, const char* call) {
  require_readable(tensor, call);
  if (tensor.dim() == 0 || tensor.size(0) % shares != 0) {
    throw Error(c10::str(call, " cannot cut ", describe(tensor), " into ", shares, " equal shares along axis 0"));
  }
}

void require_alike(const std::vector<at::Tensor>& tensors, const char* call) {
  if (tensors.empty()) throw Error(std::string(call) + " was given an empty list of tensors");
  for (const at::Tensor& tensor : tensors) {
    require_readable(tensor, call);
    if (tensor.sizes() != tensors.front().sizes() || tensor.scalar_type() != tensors.front().scalar_type()) {
      throw Error(c10::str(call, " takes a list of like tensors, one per device, but was given ",
                           describe(tensors.front()), " and ", describe(tensor)));
    }
  }
}

void require_one_each(std::size_t entries, int members, const char* call) {
  if (std::cmp_not_equal(entries, members)) {
    throw Error(c10::str(call, " needs one entry for each of the ", members, " members, but was given ", entries));
  }
}

void require_known_shape(bool has_foreign_ranks, Encoding encoding, const at::Tensor& tensor, const char* call) {
  if (has_foreign_ranks && (!tensor.defined() || encoding == Encoding::Text || encoding == Encoding::Json)) {
    throw Error(std::string(call) + ": some ranks do not use idist, so every rank must pass a number, or a tensor " +
                "of the right shape");
  }
}

at::Tensor allocate(std::int64_t elements, at::ScalarType dtype, c10::Device device) {
  return at::empty({elements}, at::TensorOptions(dtype).device(device));
}

at::Tensor flat_output(const at::Tensor& tensor, c10::Device device) {
  // Unlike view(), this gives a stride of 1 to a single element too.
  if (is_plain_on(tensor, device)) return tensor.detach().as_strided({tensor.numel()}, {1});
  return allocate(tensor.numel(), tensor.scalar_type(), device);
}

at::Tensor flat(const at::Tensor& tensor, c10::Device device) {
  at::Tensor result = flat_output(tensor, device);
  if (!is_plain_on(tensor, device)) result.view(tensor.sizes()).copy_(tensor.detach());
  return result;
}

at::Tensor room_for(ValueType type) {
  return type.encoding == Encoding::Number ? allocate(1, type.dtype, c10::kCPU) : at::Tensor();
}

at::Tensor as_bytes(const at::Tensor& flat) { return flat.view(at::kByte); }

at::Tensor write_back(const at::Tensor& target, const at::Tensor& flat) {
  const bool is_there = is_plain_on(target, flat.device()) && target.const_data_ptr() == flat.const_data_ptr();
  if (is_there) return overwritten(target);
  target.detach().copy_(flat.view(target.sizes()));
  return target;
}

at::Tensor copy_of(const void* data, std::size_t bytes, at::ScalarType dtype) {
  at::Tensor copy = allocate(static_cast<std::int64_t>(bytes / c10::elementSize(dtype)), dtype, c10::kCPU);
  if (bytes > 0) std::memcpy(copy.data_ptr(), data, bytes);
  return copy;
}

Header Header::of(Encoding encoding, const at::Tensor& tensor, bool on_device, std::int64_t note) {
  if (tensor.sizes().size() > max_axes) {
    throw Error("a tensor has " + std::to_string(tensor.dim()) + " axes; the limit is " + std::to_string(max_axes));
  }
  Header header{encoding, tensor.scalar_type(), on_device, static_cast<std::uint8_t>(tensor.dim()), note};
  std::ranges::copy(tensor.sizes(), header.sizes.begin());
  return header;
}

at::Tensor Header::pack(const std::vector<Header>& headers) {
  return copy_of(headers.data(), headers.size() * sizeof(Header), at::kByte);
}

Header Header::unpack(const at::Tensor& packed, std::size_t index) {
  Header header;
  std::memcpy(&header, packed.const_data_ptr<std::uint8_t>() + index * sizeof header, sizeof header);
  if (header.axes > max_axes || header.dtype >= at::ScalarType::Undefined || header.encoding > Encoding::Json) {
    throw MismatchError("another rank sent data where a shape was due; run with IDIST_CHECK=1 to see the calls");
  }
  return header;
}

std::int64_t Header::elements() const { return c10::multiply_integers(shape()); }

bool Header::fits(Encoding expected, const at::Tensor& tensor) const {
  return encoding == expected && (!tensor.defined() || (dtype == tensor.scalar_type() && elements() == tensor.numel()));
}

std::string Header::text() const { return describe_data(encoding, dtype, shape(), on_device); }

std::string describe(const at::Tensor& tensor, Encoding encoding, bool on_device) {
  if (tensor.defined()) return describe_data(encoding, tensor.scalar_type(), tensor.sizes(), on_device);
  return encoding == Encoding::Tensor ? "a tensor" : describe_data(encoding, at::kByte, {});
}

}  // namespace idist::detail
