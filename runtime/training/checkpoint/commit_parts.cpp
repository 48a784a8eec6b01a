#include "runtime/training/checkpoint/commit_parts.hpp"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>
#include <torch/csrc/jit/serialization/pickle.h>
#include <zlib.h>

#include <array>
#include <cstring>
#include <idist/detail/transport.hpp>
#include <numeric>

#include "runtime/base/bytes.hpp"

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

// As fast as memory can be read, which a CRC is not.
std::uint64_t sum_of_words(const void* data, std::size_t size) {
  const auto* bytes = static_cast<const char*>(data);
  std::array<std::uint64_t, 8> sums{}, words{};
  const std::size_t rest = size % sizeof words;
  std::memcpy(sums.data(), bytes + size - rest, rest);
  for (const char* end = bytes + size - rest; bytes != end; bytes += sizeof words) {
    std::memcpy(words.data(), bytes, sizeof words);
#pragma GCC unroll 8
    for (std::size_t lane = 0; lane < sums.size(); ++lane) sums[lane] += words[lane];
  }
  return std::accumulate(sums.begin(), sums.end(), std::uint64_t{0},
                         [](auto all, auto each) { return all * 31 + each; });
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
  Form form = is_shared && tensor.numel() > 0 ? Form::shared : Form::own;
  if (tensor.layout() != at::kStrided || tensor.is_quantized()) {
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

void Draft::Layout::write(std::span<char> memory, std::size_t first, std::size_t end) const {
  for (const auto& [offset, tensor] : tensors) {
    const std::size_t low = std::max(offset, first), high = std::min(offset + tensor.nbytes(), end);
    if (low >= high) continue;
    if (tensor.is_cpu()) {
      std::memcpy(memory.data() + low, static_cast<const char*>(tensor.const_data_ptr()) + (low - offset), high - low);
    } else {
      const auto count = static_cast<std::int64_t>(high - low);
      at::from_blob(memory.data() + low, {count}, at::kByte)
          .copy_(raw_bytes(tensor).narrow(0, static_cast<std::int64_t>(low - offset), count));
    }
  }
}

void Draft::write_own(std::span<char> memory) const {
  index_.copy(memory.data(), index_.size());
  own_.write(memory.subspan(aligned(index_.size())), 0, own_.size);
}

void Draft::write_share(std::span<char> memory, int local_rank, int local_ranks) const {
  const std::size_t share = aligned(shared_.size / local_ranks + 1);
  shared_.write(memory, share * local_rank, share * (local_rank + 1));
}

std::uint32_t Draft::fingerprint() const {
  uLong sum = 0;
  const auto take = [&](const void* data, std::size_t size) {
    sum = crc32_z(sum, static_cast<const Bytef*>(data), size);
  };
  std::vector<at::Tensor> on_device;
  for (const auto& [offset, tensor] : shared_.tensors) {
    const std::uint64_t total = offset + (tensor.is_cpu() ? sum_of_words(tensor.const_data_ptr(), tensor.nbytes()) : 0);
    take(&total, sizeof total);
    if (tensor.is_cpu()) continue;
    const bool has_words = tensor.nbytes() % 8 == 0 && tensor.storage_offset() * tensor.element_size() % 8 == 0;
    on_device.push_back(raw_bytes(tensor).view(has_words ? at::kLong : at::kByte).sum());
    on_device.back() = on_device.back().to(on_device.front().device());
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
