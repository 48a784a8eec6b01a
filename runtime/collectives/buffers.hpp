// From a caller's tensor to memory that a backend can move, and back.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <idist/detail/transport.hpp>
#include <string>
#include <vector>

namespace idist::detail {

// Throw Error, naming `call`, unless the tensor is defined and dense; and, to be written, has no element twice.
void require_readable(const at::Tensor& tensor, const char* call);
void require_writable(const at::Tensor& tensor, const char* call);
// Throws Error unless axis 0 can be cut into `shares` equal parts.
void require_shares(const at::Tensor& tensor, int shares, const char* call);
// Throws Error unless there are tensors, all readable and of one shape and dtype.
void require_alike(const std::vector<at::Tensor>& tensors, const char* call);
void require_one_each(std::size_t entries, int members, const char* call);
// Foreign ranks neither send nor expect a header, so among them every rank must know the shape by itself.
void require_known_shape(bool has_foreign_ranks, Encoding encoding, const at::Tensor& tensor, const char* call);

// The elements in order along one axis on `device`. That is the tensor's own memory wherever possible.
at::Tensor flat(const at::Tensor& tensor, c10::Device device);
// Like flat(), but with no promise about the contents.
at::Tensor flat_output(const at::Tensor& tensor, c10::Device device);
at::Tensor allocate(std::int64_t elements, at::ScalarType dtype, c10::Device device);
// Where a number is received. Undefined for the other values, whose length only the sender knows.
at::Tensor room_for(ValueType type);
// Backends move every dtype as bytes.
at::Tensor as_bytes(const at::Tensor& flat);
// Tells autograd, as an in-place operation does, so that no backward pass takes the new values for those it has saved.
inline const at::Tensor& overwritten(const at::Tensor& tensor) {
  if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): as Tensor::add_() does
}
// Copies `flat` into `target` unless it is there already, and returns `target`.
at::Tensor write_back(const at::Tensor& target, const at::Tensor& flat);

// What a receiver must know before a payload arrives.
struct Header {
  static constexpr std::size_t max_axes = 64;

  Encoding encoding = Encoding::Tensor;
  at::ScalarType dtype = at::kByte;
  bool on_device = false;
  std::uint8_t axes = 0;
  // For scatter, the bytes of the largest piece; for a message, its payload's tag.
  std::int64_t note = 0;
  std::array<std::int64_t, max_axes> sizes{};

  static Header of(Encoding encoding, const at::Tensor& tensor, bool on_device, std::int64_t note = 0);
  // Headers travel as the rows of a CPU tensor.
  static at::Tensor pack(const std::vector<Header>& headers);
  static Header unpack(const at::Tensor& packed, std::size_t index = 0);

  c10::IntArrayRef shape() const { return {sizes.data(), axes}; }
  std::int64_t elements() const;
  // Whether a payload fits a receiver that expects `expected`, in `tensor` if that is defined.
  bool fits(Encoding expected, const at::Tensor& tensor) const;
  std::string text() const;
};

// As Header::text() would give it. The tensor may be undefined.
std::string describe(const at::Tensor& tensor, Encoding encoding = Encoding::Tensor, bool on_device = false);

}  // namespace idist::detail
