// The files of torch.save: a ZIP archive with a pickle and a record for each storage, or before PyTorch 1.6 five
// pickles and then the storages.
#include <algorithm>
#include <unordered_set>

#include "runtime/training/weights/formats.hpp"
#include "runtime/training/weights/pickle.hpp"
#include "runtime/training/weights/zip_directory.hpp"

namespace idist::detail {
namespace {

using namespace std::string_view_literals;
using Storages = std::function<std::string_view(std::string_view key)>;

// The number that the first pickle holds.
constexpr auto legacy_magic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"sv;

const Pickled& item(const Pickled& sequence, std::size_t index) {
  if (index >= sequence.items.size()) throw Damaged("its pickle is malformed");
  return *sequence.items[index];
}

std::vector<std::int64_t> integers(const Pickled& sequence) {
  std::vector<std::int64_t> all;
  all.reserve(sequence.items.size());
  for (const Pickled* each : sequence.items) all.push_back(each->integer);
  return all;
}

// Takes "torch FloatStorage" and "torch float32" alike.
at::ScalarType dtype_named(std::string_view name) {
  for (int number = 0; number < static_cast<int>(at::ScalarType::Undefined); ++number) {
    const auto dtype = static_cast<at::ScalarType>(number);
    if (name == c10::str("torch ", dtype, "Storage") || name == c10::str("torch ", c10::getDtypeNames(dtype).first))
      return dtype;
  }
  if (name.ends_with(" UntypedStorage")) return at::kByte;
  throw CheckpointError(c10::str("it has tensors of '", name, "', which this LibTorch lacks"));
}

// A storage's identifier is ("storage", its type, its key, its device, its size).
struct StorageId {
  explicit StorageId(const Pickled& storage)
      : dtype(dtype_named(item(item(storage, 0), 1).text)), key(item(item(storage, 0), 2).text) {}
  at::ScalarType dtype;
  std::string_view key;
};

// Finds the tensors, and names each by the keys that lead to it.
class TensorFinder {
 public:
  TensorFinder(const MappedFile& file, Storages storages) : file_(file), storages_(std::move(storages)) {}

  Weights find(const Pickled& root) {
    visit(root, "");
    return std::move(found_);
  }

 private:
  static constexpr std::size_t deepest = 256, longest_name = 4096;

  void visit(const Pickled& value, const std::string& name) {
    if (++visits_ > 4 * Pickle::most_values || path_.size() > deepest || name.size() > longest_name) {
      throw CheckpointError("its objects are nested too deeply; save the state_dict alone");
    }
    if (!path_.insert(&value).second) return;
    const auto within = [&](std::string_view key) {
      // A module that was saved whole keeps its members in these.
      if (key == "_parameters" || key == "_buffers" || key == "_modules") return name;
      return c10::str(name, name.empty() ? "" : ".", key);
    };
    if (value.kind != Pickled::Call || !visit_call(item(value, 0).text, item(value, 1), name)) {
      for (const auto& [key, member] : value.entries) {
        visit(*member, within(key->kind == Pickled::Integer ? std::to_string(key->integer) : std::string(key->text)));
      }
      for (std::size_t index = 0; value.kind == Pickled::Container && index < value.items.size(); ++index) {
        if (value.items[index]->kind >= Pickled::Container) visit(*value.items[index], within(std::to_string(index)));
      }
      if (value.state != nullptr) visit(*value.state, name);
    }
    path_.erase(&value);
  }

  // Returns whether the call makes a tensor.
  bool visit_call(std::string_view function, const Pickled& arguments, const std::string& name) {
    // Python 2 gave the constructor a list of pairs.
    if (function == "collections OrderedDict" && !arguments.items.empty()) {
      for (const Pickled* pair : item(arguments, 0).items) {
        const Pickled entry{.kind = Pickled::Container, .entries = {{&item(*pair, 0), &item(*pair, 1)}}};
        visit(entry, name);
      }
    }
    if (!function.starts_with("torch.") || function.find(" _rebuild_") == std::string_view::npos) return false;
    function.remove_prefix(function.find(' ') + 1);
    if (function.starts_with("_rebuild_parameter")) {
      visit(item(arguments, 0), name);
    } else if (function.starts_with("_rebuild_from_type")) {
      const Pickled call{.kind = Pickled::Call, .items = {&item(arguments, 0), &item(arguments, 2)}};
      visit(call, name);
    } else if (function == "_rebuild_tensor" || function == "_rebuild_tensor_v2" || function == "_rebuild_tensor_v3") {
      const StorageId storage(item(arguments, 0));
      const bool has_dtype = function.ends_with("v3");
      at::Tensor tensor =
          tensor_in(file_, storages_(storage.key), has_dtype ? dtype_named(item(arguments, 6).text) : storage.dtype,
                    integers(item(arguments, 2)), integers(item(arguments, 3)), item(arguments, 1).integer);
      // A last argument lists the signs that are yet to be applied.
      for (const auto& [flag, _] : arguments.items.back()->entries) {
        tensor = flag->text == "conj" ? tensor.conj_physical() : flag->text == "neg" ? tensor.neg() : tensor;
      }
      if (!found_.emplace(name, tensor).second)
        throw CheckpointError("two of its tensors come to the name '" + name + "'");
    } else {
      // Sparse, quantized and the like. They matter only to a model that asks for them.
      found_.emplace(name, at::Tensor());
    }
    return true;
  }

  const MappedFile& file_;
  Storages storages_;
  Weights found_;
  std::unordered_set<const Pickled*> path_;
  std::size_t visits_ = 0;
};

Weights read_zip(const MappedFile& file) {
  const ZipDirectory zip(file.bytes());
  for (const auto& [name, record] : zip.records) {
    // torch.save can be told to leave the checksums out.
    if (record.is_compressed || record.crc == 0 || record.crc == file.crc32_of(record.bytes)) continue;
    throw Damaged("the checksum of its record " + name + " is wrong");
  }
  if (!zip.records.contains("data.pkl"))
    throw CheckpointError("it is a ZIP archive, but not one of torch.save; unpack it first");
  if (zip.records.contains("byteorder") && zip.at("byteorder") == "big") {
    throw CheckpointError("a big-endian machine saved it; load it in Python, and save it again");
  }
  ByteReader reader(zip.at("data.pkl"));
  const auto storage = [&](std::string_view key) { return zip.at(c10::str("data/", key)); };
  return TensorFinder(file, storage).find(Pickle(reader).root());
}

Weights read_legacy(const MappedFile& file) {
  ByteReader reader(file.bytes());
  const Pickle magic(reader), protocol(reader), machine(reader), content(reader), keys(reader);
  std::map<std::string_view, std::size_t> element_sizes;
  for (const Pickled& value : content.values()) {
    if (value.kind != Pickled::Persistent || item(item(value, 0), 0).text != "storage") continue;
    const StorageId storage(value);
    element_sizes[storage.key] = c10::elementSize(storage.dtype);
  }
  std::map<std::string_view, std::string_view> storages;
  for (const Pickled* key : keys.root().items) {
    const std::uint64_t elements = std::min<std::uint64_t>(reader.number(8), file.bytes().size());
    storages[key->text] = reader.take(elements * element_sizes[key->text]);
  }
  return TensorFinder(file, [&](std::string_view key) { return storages[key]; }).find(content.root());
}

}  // namespace

bool is_torch_file(std::string_view bytes) {
  constexpr std::size_t magic_within = 32;
  return bytes.starts_with("PK\3\4") ||
         (bytes.starts_with('\x80') && bytes.substr(0, magic_within).find(legacy_magic) != std::string_view::npos);
}

Weights read_torch_file(const MappedFile& file) {
  return file.bytes().starts_with("PK") ? read_zip(file) : read_legacy(file);
}

}  // namespace idist::detail
