#include "tests/conformance/suite.hpp"

#include <ATen/ops/empty.h>

#include <cstring>
#include <idist/error.hpp>
#include <random>

namespace suite {
namespace {

int checks = 0;

[[noreturn]] void fail(const std::string& what, Here here) {
  throw std::logic_error(std::string(here.file_name()) + ":" + std::to_string(here.line()) + ": " + what);
}

std::string bytes_in(const at::Tensor& tensor) {
  const at::Tensor plain = tensor.detach().cpu().resolve_conj().contiguous();
  return {static_cast<const char*>(plain.const_data_ptr()), plain.nbytes()};
}

std::string summary(const at::Tensor& tensor) {
  return tensor.defined() ? c10::str(tensor.scalar_type(), tensor.sizes()) : "undefined";
}

}  // namespace

const std::vector<at::ScalarType>& all_dtypes() {
  static const std::vector<at::ScalarType> dtypes = {
      at::kBool,          at::kByte,        at::kChar,          at::kShort,           at::kUInt16,
      at::kInt,           at::kUInt32,      at::kLong,          at::kUInt64,          at::kHalf,
      at::kBFloat16,      at::kFloat,       at::kDouble,        at::kComplexHalf,     at::kComplexFloat,
      at::kComplexDouble, at::kFloat8_e5m2, at::kFloat8_e4m3fn, at::kFloat8_e5m2fnuz, at::kFloat8_e4m3fnuz};
  return dtypes;
}

const std::vector<Form>& all_forms() {
  static const std::vector<Form> forms = {{{}},
                                          {{0, 3}},
                                          {{12, 0}},
                                          {{12, 11}},
                                          {{12, 2, 3}, Memory::Transposed},
                                          {{12}, Memory::WithGaps},
                                          {{12}, Memory::Conjugated},
                                          {{12}, Memory::RequiringGrad}};
  return forms;
}

void for_each_tensor(const Stage& stage, const std::function<void(at::ScalarType, const Form&)>& check) {
  for (const at::ScalarType dtype : stage.dtypes) {
    for (const Form& form : all_forms()) {
      if (form.memory == Memory::Conjugated && dtype != at::kComplexFloat) continue;
      if (form.memory == Memory::RequiringGrad && dtype != at::kFloat) continue;
      try {
        check(dtype, form);
      } catch (const std::exception& error) {
        throw std::logic_error(c10::str(error.what(), "\n  with ", dtype, c10::IntArrayRef(form.shape), " in layout ",
                                        static_cast<int>(form.memory), " on ", stage.device));
      }
    }
  }
}

at::Tensor noise(at::ScalarType dtype, const Shape& shape, int seed) {
  at::Tensor tensor = at::empty(shape, dtype);
  std::minstd_rand random(seed * 7919 + 104729);
  auto* bytes = static_cast<std::uint8_t*>(tensor.data_ptr());
  for (std::size_t i = 0; i < tensor.nbytes(); ++i) bytes[i] = (random() >> 8) & (dtype == at::kBool ? 1 : 255);
  // No NaN, whose bits a GPU may change as it conjugates, and XLA as it takes a float16. This clears a bit of each
  // exponent.
  const std::size_t width = dtype == at::kComplexFloat ? 4 : dtype == at::kHalf ? 2 : 0;
  for (std::size_t end = width; width > 0 && end <= tensor.nbytes(); end += width) bytes[end - 1] &= 0xBF;
  return tensor;
}

at::Tensor arrange(const at::Tensor& values, Memory memory, c10::Device device) {
  const auto options = values.options().device(device);
  Shape shape = values.sizes().vec();
  at::Tensor tensor = at::empty(shape, options);
  if (memory == Memory::Transposed) {
    std::swap(shape.front(), shape.back());
    tensor = at::empty(shape, options).transpose(0, -1);
  } else if (memory == Memory::WithGaps) {
    shape.push_back(3);
    tensor = at::empty(shape, options).select(-1, 1);
  } else if (memory == Memory::Conjugated) {
    tensor = tensor.conj();
  }
  return tensor.copy_(values).requires_grad_(memory == Memory::RequiringGrad);
}

at::Tensor joined(const std::vector<at::Tensor>& parts) {
  Shape shape = parts.front().dim() == 0 ? Shape{1} : parts.front().sizes().vec();
  shape.front() = 0;
  std::string bytes;
  for (const at::Tensor& part : parts) {
    shape.front() += part.dim() == 0 ? 1 : part.size(0);
    bytes += bytes_in(part);
  }
  at::Tensor result = at::empty(shape, parts.front().scalar_type());
  bytes.copy(static_cast<char*>(result.data_ptr()), bytes.size());
  return result;
}

at::Tensor floats(const std::vector<float>& values) {
  at::Tensor tensor = at::empty({std::ssize(values)}, at::kFloat);
  std::ranges::copy(values, tensor.data_ptr<float>());
  return tensor;
}

void expect(bool holds, Here here) {
  ++checks;
  if (!holds) fail("does not hold", here);
}

void expect_same(const at::Tensor& actual, const at::Tensor& expected, Here here) {
  ++checks;
  if (summary(actual) != summary(expected)) fail("got " + summary(actual) + " for " + summary(expected), here);
  if (actual.defined() && bytes_in(actual) != bytes_in(expected)) fail("the elements differ", here);
}

void expect_error(const std::function<void()>& call, const std::string& part, Here here) {
  ++checks;
  try {
    call();
  } catch (const idist::Error& error) {
    if (std::strstr(error.what(), part.c_str())) return;
    fail("'" + part + "' is not in: " + error.what(), here);
  }
  fail("no error, where one with '" + part + "' was due", here);
}

int checks_so_far() { return checks; }

}  // namespace suite
