#include "runtime/training/checkpoint/commit_parts.hpp"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>
#include <torch/csrc/jit/serialization/pickle.h>
#include <zlib.h>

#include <algorithm>
#include <cstring>
#include <idist/detail/transport.hpp>
#include <idist/training/checkpoint_error.hpp>

#include "runtime/base/bytes.hpp"
#include "runtime/collectives/lazy_device.hpp"
#include "runtime/training/checkpoint/word_sums.hpp"

namespace idist::detail {
namespace {

constexpr std::string_view part_magic = "idist-c+";
constexpr std::int64_t part_version = 1;
constexpr std::size_t part_header_size = 24;  // those two, and the index's size

enum class Form : std::uint8_t { own, shared, pickled };

std::size_t aligned(std::size_t size) { return (size + 63) / 64 * 64; }

at::Tensor raw_bytes(const at::Tensor& dense) {
  return dense.detach().as_strided({dense.numel()}, {1}).view(at::kByte);
}

// The bytes from `first` to `end` of a tensor on a device.
void fetch(const at::Tensor& tensor, std::size_t first, std::size_t end, char* to) {
  const auto count = static_cast<std::int64_t>(end - first);
  if (count == 0) return;
  at::from_blob(to, {count}, at::kByte).copy_(raw_bytes(tensor).narrow(0, static_cast<std::int64_t>(first), count));
}

at::Tensor sum_on_device(const at::Tensor& tensor) {
  const bool has_words = tensor.nbytes() % 8 == 0 && tensor.storage_offset() * tensor.element_size() % 8 == 0;
  return raw_bytes(tensor).view(has_words ? at::kLong : at::kByte).sum();
}

std::span<const char> host_bytes(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

void put(std::string& index, std::int64_t number) { index += bytes_of(number); }

void put(std::string& index, const std::string& text) {
  put(index, std::ssize(text));
  index += text;
}

class PartReader {
 public:
  PartReader(std::span<char> own, std::function<std::span<char>()> shared) : index_(own), shared_(std::move(shared)) {
    if (!std::string_view(own.data(), own.size()).starts_with(part_magic))
      throw CheckpointError("it is not that of a C++ program; choose another --state-dir");
    number();
    if (const std::int64_t version = number(); version != part_version)
      throw CheckpointError(c10::str("it has format version ", version, "; use the idist that made it"));
    const std::size_t start = aligned(part_header_size + number());
    own_ = within(own, start, own.size() - start);
  }

  std::int64_t number() {
    std::int64_t value = 0;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  std::string text() {
    const std::span<char> bytes = take(number());
    return {bytes.data(), bytes.size()};
  }

  NamedTensors tensors() {
    NamedTensors all;
    for (std::int64_t left = number(); left > 0; --left) {
      std::string name = text();
      all.emplace_back(std::move(name), tensor());
    }
    return all;
  }

 private:
  static std::span<char> within(std::span<char> memory, std::size_t offset, std::size_t size) {
    if (offset > memory.size() || size > memory.size() - offset) throw CheckpointError("it is cut short");
    return memory.subspan(offset, size);
  }

  std::span<char> take(std::size_t size) {
    const std::span<char> taken = within(index_, 0, size);
    index_ = index_.subspan(size);
    return taken;
  }

  at::Tensor tensor() {
    const auto form = static_cast<Form>(number());
    const auto dtype = static_cast<at::ScalarType>(number());
    const std::size_t offset = number();
    std::vector<std::int64_t> sizes, strides;
    for (std::int64_t left = number(); left > 0; --left) {
      sizes.push_back(number());
      strides.push_back(number());
    }
    const std::size_t size = c10::multiply_integers(sizes) * c10::elementSize(dtype);
    const std::span<char> bytes = within(form == Form::shared ? shared_() : own_, offset, size);
    if (form == Form::pickled) return torch::jit::pickle_load({bytes.begin(), bytes.end()}).toTensor();
    return at::from_blob(bytes.data(), sizes, strides, dtype);
  }

  std::span<char> index_, own_;
  std::function<std::span<char>()> shared_;
};

}  // namespace

Draft::Draft(const SavedState& saved, const std::unordered_set<const void*>& replicas)
    : index_(part_header_size, '\0') {
  put(index_, std::ssize(saved.random_states.at(0)));
  for (const at::Tensor& state : saved.random_states[0]) add("", state, false);
  put(index_, std::ssize(saved.entries));
  for (const auto& [name, entry] : saved.entries) {
    const auto* several = std::get_if<NamedTensors>(&entry);
    put(index_, name);
    put(index_, several ? 1 : 0);
    put(index_, several ? std::ssize(*several) : 1);
    if (!several) {
      add("", std::get<at::Tensor>(entry), false);
      continue;
    }
    for (const auto& [key, tensor] : *several) add(key, tensor, replicas.contains(tensor.unsafeGetTensorImpl()));
  }
  const std::uint64_t size = index_.size() - part_header_size;
  index_.replace(0, part_header_size, std::string(part_magic) + bytes_of(part_version) + bytes_of(size));
}

void Draft::add(const std::string& name, at::Tensor tensor, bool is_shared) {
  if (is_lazy(tensor.device())) tensor = tensor.detach().cpu();
  Form form = is_shared && tensor.numel() > 0 ? Form::shared : Form::own;
  if (!is_dense(tensor)) {
    const std::vector<char> bytes = torch::jit::pickle_save(tensor.detach().cpu());
    tensor = copy_of(bytes.data(), bytes.size(), at::kByte);
    form = Form::pickled;
  } else if (!tensor.is_non_overlapping_and_dense() || tensor.is_conj() || tensor.is_neg()) {
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous();
  }
  Layout& layout = form == Form::shared ? shared_ : own_;
  put(index_, name);
  for (const std::int64_t number : {static_cast<std::int64_t>(form), static_cast<std::int64_t>(tensor.scalar_type()),
                                    static_cast<std::int64_t>(layout.size), tensor.dim()})
    put(index_, number);
  for (std::int64_t axis = 0; axis < tensor.dim(); ++axis) {
    put(index_, tensor.size(axis));
    put(index_, tensor.stride(axis));
  }
  layout.tensors.emplace_back(layout.size, tensor);
  layout.size += aligned(tensor.nbytes());
}

std::size_t Draft::own_size() const { return aligned(index_.size()) + own_.size; }

void Draft::write_own(std::span<char> memory) const {
  index_.copy(memory.data(), index_.size());
  for (const auto& [offset, tensor] : own_.tensors) {
    char* to = memory.data() + aligned(index_.size()) + offset;
    if (tensor.is_cpu()) {
      std::ranges::copy(host_bytes(tensor), to);
    } else {
      fetch(tensor, 0, tensor.nbytes(), to);
    }
  }
}

std::uint32_t Draft::write_share(std::span<char> memory, int local_rank, int local_ranks) const {
  const std::size_t share = aligned(shared_.size / local_ranks + 1);
  uLong sum = 0;
  const auto take = [&](const void* data, std::size_t size) {
    sum = crc32_z(sum, static_cast<const Bytef*>(data), size);
  };
  std::vector<at::Tensor> on_device;
  for (const auto& [offset, tensor] : shared_.tensors) {
    const std::size_t first = std::clamp(share * local_rank, offset, offset + tensor.nbytes()) - offset;
    const std::size_t end = std::clamp(share * (local_rank + 1), offset, offset + tensor.nbytes()) - offset;
    char* to = memory.data() + offset + first;
    WordSums sums;
    if (tensor.is_cpu()) {
      sums.add(host_bytes(tensor).first(first));
      sums.add_and_copy(host_bytes(tensor).subspan(first, end - first), to);
      sums.add(host_bytes(tensor).subspan(end));
    } else {
      fetch(tensor, first, end, to);
      on_device.push_back(sum_on_device(tensor));
      on_device.back() = on_device.back().to(on_device.front().device());
    }
    const std::uint64_t total = offset + sums.total();
    take(&total, sizeof total);
  }
  if (!on_device.empty()) {
    const at::Tensor fetched = at::stack(on_device).cpu();
    take(fetched.const_data_ptr(), fetched.nbytes());
  }
  return sum;
}

SavedState read_parts(std::span<char> own, const std::function<std::span<char>()>& shared) {
  PartReader reader(own, shared);
  SavedState saved;
  auto& generators = saved.random_states.emplace_back();
  for (const auto& [_, state] : reader.tensors()) generators.push_back(state);
  for (std::int64_t left = reader.number(); left > 0; --left) {
    SavedState::Entry& entry = saved.entries[reader.text()];
    const bool is_several = reader.number() != 0;
    NamedTensors tensors = reader.tensors();
    entry = is_several ? SavedState::Entry(std::move(tensors)) : tensors.at(0).second;
  }
  return saved;
}

}  // namespace idist::detail
