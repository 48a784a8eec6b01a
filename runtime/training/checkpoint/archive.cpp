#include "runtime/training/checkpoint/archive.hpp"

#include <ATen/core/functional.h>
#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/jit/serialization/pickler.h>
#include <torch/csrc/jit/serialization/unpickler.h>

#include <idist/training/checkpoint_error.hpp>

#include "runtime/training/weights/zip_directory.hpp"

namespace idist::detail {
namespace {

constexpr std::int64_t format_version = 2;

c10::impl::GenericDict new_dict() { return c10::impl::GenericDict(c10::StringType::get(), c10::AnyType::get()); }

c10::impl::GenericDict to_dict(const SavedState::Entries& entries) {
  auto all = new_dict();
  for (const auto& [name, entry] : entries) {
    auto tensors = new_dict();
    for (const auto& [key, tensor] : tensors_of(entry)) tensors.insert(key, tensor);
    all.insert(name, std::holds_alternative<at::Tensor>(entry) ? tensors.at("") : tensors);
  }
  return all;
}

SavedState::Entries to_entries(const c10::impl::GenericDict& all) {
  SavedState::Entries entries;
  for (const auto& item : all) {
    const std::string& name = item.key().toStringRef();
    if (name == header_key) continue;
    if (item.value().isTensor()) {
      entries[name] = item.value().toTensor();
      continue;
    }
    auto& tensors = entries[name].emplace<NamedTensors>();
    for (const auto& each : item.value().toGenericDict())
      tensors.emplace_back(each.key().toStringRef(), each.value().toTensor());
  }
  return entries;
}

template <class Values, class Convert>
c10::IValue to_tuple(const Values& values, const Convert& convert) {
  return c10::ivalue::Tuple::create(
      c10::fmap(values, [&](const auto& value) -> c10::IValue { return convert(value); }));
}

}  // namespace

ArchiveWriter::ArchiveWriter(const SavedState& saved) {
  auto header = new_dict();
  header.insert("version", format_version);
  header.insert("step", saved.step);
  header.insert("score", saved.score);
  header.insert("random_states",
                to_tuple(saved.random_states, [](const auto& states) { return to_tuple(states, std::identity()); }));
  header.insert("ranks", to_tuple(saved.own_entries, to_dict));
  auto root = to_dict(saved.entries);
  root.insert(header_key, header);

  // torch::pickle_save would build the file in memory, and add type tags that torch.load refuses by default.
  torch::jit::Pickler pickler([&](const char* data, std::size_t size) { pickle_.append(data, size); }, nullptr, nullptr,
                              nullptr, nullptr, /*tag_aggregates=*/false);
  pickler.protocol();
  pickler.pushIValue(root);
  pickler.stop();
  records_ = pickler.tensorData();
}

void ArchiveWriter::write(const ByteSink& sink, const std::function<at::Tensor(const at::Tensor&)>& values_of) const {
  caffe2::serialize::PyTorchStreamWriter zip([&](const void* data, std::size_t size) {
    sink({static_cast<const char*>(data), size});
    return size;
  });
  zip.writeRecord("data.pkl", pickle_.data(), pickle_.size());
  std::size_t number = 0;
  for (const at::Tensor& record : records_) {
    zip.writeRecord("data/" + std::to_string(number++), values_of(record).storage().data(), record.storage().nbytes());
  }
  zip.writeEndOfFile();
}

SavedState read_archive(const MappedFile& file) {
  const ZipDirectory zip(file.bytes());
  std::string_view pickle = zip.at("data.pkl");
  const auto read = [&](char* to, std::size_t most) {
    const std::size_t size = pickle.copy(to, most);
    pickle.remove_prefix(size);
    return size;
  };
  const auto record = [&](const std::string& name) { return file.share(zip.at("data/" + name)); };
  const auto root =
      torch::jit::Unpickler(read, nullptr, nullptr, record, c10::Device(c10::kCPU)).parse_ivalue().toGenericDict();
  const auto header = root.at(header_key).toGenericDict();
  const std::int64_t version = header.at("version").toInt();
  if (version > format_version) {
    throw CheckpointError(c10::str("it has format version ", version, " and this library reads up to version ",
                                   format_version, "; use a newer idist"));
  }

  SavedState saved{
      .step = header.at("step").toInt(), .score = header.at("score").toOptional<double>(), .entries = to_entries(root)};
  const auto generators = header.at("random_states").toTuple();
  for (const c10::IValue& rank : generators->elements()) {
    auto& states = saved.random_states.emplace_back();
    for (const c10::IValue& state : rank.toTupleRef().elements()) states.push_back(state.toTensor());
  }
  if (version == 1) return saved;
  const auto ranks = header.at("ranks").toTuple();
  for (const c10::IValue& rank : ranks->elements()) saved.own_entries.push_back(to_entries(rank.toGenericDict()));
  return saved;
}

}  // namespace idist::detail
