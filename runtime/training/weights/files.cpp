// Finding weights on the disk, and telling their format.
#include <ATen/ops/empty.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "runtime/training/weights/formats.hpp"

namespace idist {
namespace detail {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t largest_index = 100'000'000;

Weights read_one(const MappedFile& file) {
  const std::string_view bytes = file.bytes();
  if (is_safetensors(bytes) && !bytes.starts_with("PK\3\4")) return read_safetensors(file);
  if (is_torch_file(bytes)) return read_torch_file(file);
  if (bytes.empty()) throw Damaged("it is empty");
  if (bytes.starts_with("version https://git-lfs"))
    throw CheckpointError("it only points to a file in Git LFS; run git lfs pull");
  throw CheckpointError("it is a file of neither torch.save nor safetensors");
}

template <class Read>
auto reading(const fs::path& path, const Read& read) {
  const MappedFile file(path);
  try {
    return read(file);
  } catch (const Damaged& damage) {
    throw CheckpointError(path.string() + " is damaged or cut short, since " + damage.what() +
                          "; fetch or save it again");
  } catch (const CheckpointError& error) {
    throw CheckpointError("cannot load " + path.string() + ": " + error.what());
  }
}

// Returns the names in each shard.
std::map<std::string, std::vector<std::string>> read_index(const MappedFile& file) try {
  if (file.bytes().size() > largest_index)
    throw CheckpointError(c10::str("an index may have ", largest_index, " bytes at most"));
  const auto index = nlohmann::json::parse(file.bytes());
  if (!index.contains("weight_map"))
    throw CheckpointError("it has no weight_map, as the index of sharded weights has; give its folder");
  std::map<std::string, std::vector<std::string>> shards;
  for (const auto& [name, shard] : index["weight_map"].items()) {
    const fs::path path = fs::path(shard.get<std::string>()).lexically_normal();
    if (path.empty() || path.is_absolute() || *path.begin() == "..")
      throw CheckpointError("it names a shard outside its folder");
    shards[path].push_back(name);
  }
  return shards;
} catch (const nlohmann::json::exception& error) {
  throw CheckpointError(std::string("it is not a valid index in UTF-8: ") + error.what());
}

Weights read_shards(const fs::path& index) {
  Weights all;
  for (const auto& [shard, names] : reading(index, read_index)) {
    const fs::path path = index.parent_path() / shard;
    const Weights weights = reading(path, read_one);
    for (const std::string& name : names) {
      if (!weights.contains(name))
        throw CheckpointError(c10::str(path.string(), " lacks '", name, "', which its index lists; fetch both again"));
      all[name] = weights.at(name);
    }
  }
  return all;
}

fs::path weights_in(const fs::path& folder) {
  for (const char* name :
       {"model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    if (fs::exists(fs::symlink_status(folder / name))) return folder / name;
  }
  throw CheckpointError(folder.string() +
                        " has no model.safetensors or pytorch_model.bin, nor an index of them; name the file");
}

}  // namespace

at::Tensor tensor_in(const MappedFile& file, std::string_view storage, at::ScalarType dtype,
                     const std::vector<std::int64_t>& sizes, std::vector<std::int64_t> strides, std::int64_t offset) {
  const auto beyond = [] { return Damaged("a tensor reaches beyond its bytes"); };
  const bool is_row_by_row = strides.empty();
  if (is_row_by_row) strides.resize(sizes.size());
  if (strides.size() != sizes.size() || offset < 0) throw beyond();
  // Empty axes count as one here, as they do for strides.
  std::int64_t elements = 1, last = offset, reach = 0;
  for (std::size_t axis = sizes.size(); axis-- > 0;) {
    if (is_row_by_row) strides[axis] = elements;
    const std::int64_t size = std::max<std::int64_t>(sizes[axis], 1);
    if (sizes[axis] < 0 || strides[axis] < 0 || __builtin_mul_overflow(elements, size, &elements) ||
        __builtin_mul_overflow(size - 1, strides[axis], &reach) || __builtin_add_overflow(last, reach, &last)) {
      throw beyond();
    }
  }
  if (std::ranges::count(sizes, 0) > 0) return at::empty(sizes, dtype);
  const std::size_t width = c10::elementSize(dtype);
  if (std::cmp_greater_equal(last, storage.size() / width)) throw beyond();
  storage = storage.substr(offset * width, (last - offset + 1) * width);

  const bool is_aligned = reinterpret_cast<std::uintptr_t>(storage.data()) % width == 0;
  c10::DataPtr data =
      is_aligned ? file.share(storage) : c10::GetAllocator(c10::kCPU)->clone(storage.data(), storage.size());
  return at::empty({0}, dtype).set_(c10::Storage({}, storage.size(), std::move(data)), 0, sizes, strides);
}

bool is_whole_weights_file(const MappedFile& file) try {
  if (!is_safetensors(file.bytes()) && !is_torch_file(file.bytes())) return false;
  // The seal of a checkpoint is its ZIP comment.
  if (file.bytes().starts_with("PK\3\4") && !file.bytes().ends_with(std::string(2, '\0'))) return false;
  read_one(file);
  return true;
} catch (const Damaged&) {
  return false;
} catch (const CheckpointError&) {
  return true;
}

}  // namespace detail

Weights read_weights(const std::filesystem::path& path) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) return read_weights(detail::weights_in(path));
  return path.extension() == ".json" ? detail::read_shards(path) : detail::reading(path, detail::read_one);
}

void save_weights(const Weights& weights, const std::filesystem::path& path) {
  detail::make_folder_for(path);
  detail::write_whole(path, [&](const detail::ByteSink& sink) { detail::write_safetensors(weights, sink); });
}

}  // namespace idist
