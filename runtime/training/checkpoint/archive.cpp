#include "runtime/training/checkpoint/archive.hpp"

#include <ATen/core/functional.h>
#include <caffe2/serialize/in_memory_adapter.h>
#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/jit/serialization/import_read.h>
#include <torch/csrc/jit/serialization/pickler.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/optimizer.h>
#include <torch/serialize/archive.h>

#include <idist/detail/transport.hpp>

namespace idist::detail {
namespace {

constexpr std::int64_t format_version = 1;

c10::impl::GenericDict new_dict() { return c10::impl::GenericDict(c10::StringType::get(), c10::AnyType::get()); }

// A plain tensor on the CPU whose storage holds nothing else, since the whole storage is what gets written.
at::Tensor storable(const at::Tensor& tensor) {
  const at::Tensor plain = tensor.detach().cpu().resolve_conj().resolve_neg();
  return plain.is_sparse() || plain.storage().nbytes() == plain.nbytes() ? plain : plain.clone();
}

c10::IValue to_value(const SavedState::Entry& entry) {
  if (const auto* tensor = std::get_if<at::Tensor>(&entry)) return storable(*tensor);
  auto tensors = new_dict();
  for (const auto& [name, tensor] : std::get<NamedTensors>(entry)) tensors.insert(name, storable(tensor));
  return tensors;
}

SavedState::Entry to_entry(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor();
  NamedTensors tensors;
  for (const auto& item : value.toGenericDict())
    tensors.emplace_back(item.key().toStringRef(), item.value().toTensor());
  return tensors;
}

c10::IValue to_value(const SavedState& saved) {
  std::vector<c10::IValue> ranks;
  ranks.reserve(saved.random_states.size());
  for (const auto& states : saved.random_states) {
    ranks.emplace_back(c10::ivalue::Tuple::create(c10::fmap<c10::IValue>(c10::fmap(states, storable))));
  }
  auto header = new_dict();
  header.insert("version", format_version);
  header.insert("step", saved.step);
  header.insert("score", saved.score);
  header.insert("random_states", c10::ivalue::Tuple::create(std::move(ranks)));

  auto root = new_dict();
  root.insert(header_key, header);
  for (const auto& [name, entry] : saved.entries) root.insert(name, to_value(entry));
  return root;
}

}  // namespace

void write_archive(const SavedState& saved, const ByteSink& sink) {
  // torch::pickle_save would build the file in memory, and add type tags that torch.load refuses by default.
  std::string pickle;
  torch::jit::Pickler pickler([&](const char* data, std::size_t size) { pickle.append(data, size); }, nullptr, nullptr,
                              nullptr, nullptr, /*tag_aggregates=*/false);
  pickler.protocol();
  pickler.pushIValue(to_value(saved));
  pickler.stop();

  caffe2::serialize::PyTorchStreamWriter zip([&](const void* data, std::size_t size) {
    sink({static_cast<const char*>(data), size});
    return size;
  });
  zip.writeRecord("data.pkl", pickle.data(), pickle.size());
  std::size_t number = 0;
  for (const at::Tensor& tensor : pickler.tensorData()) {
    zip.writeRecord("data/" + std::to_string(number++), tensor.storage().data(), tensor.storage().nbytes());
  }
  zip.writeEndOfFile();
}

SavedState read_archive(const at::Tensor& bytes) {
  caffe2::serialize::PyTorchStreamReader zip(
      std::make_shared<caffe2::serialize::MemoryReadAdapter>(bytes.const_data_ptr(), bytes.numel()));
  const auto root =
      torch::jit::readArchiveAndTensors("data", "", "", {}, {}, c10::Device(c10::kCPU), zip).toGenericDict();
  const auto header = root.at(header_key).toGenericDict();
  if (const std::int64_t version = header.at("version").toInt(); version != format_version) {
    throw CheckpointError(c10::str("it has format version ", version, " and this library reads version ",
                                   format_version, "; use a newer idist"));
  }

  SavedState saved{.step = header.at("step").toInt(), .score = header.at("score").toOptional<double>()};
  const auto ranks = header.at("random_states").toTuple();
  for (const c10::IValue& rank : ranks->elements()) {
    auto& states = saved.random_states.emplace_back();
    for (const c10::IValue& state : rank.toTupleRef().elements()) states.push_back(state.toTensor());
  }
  for (const auto& item : root) {
    if (item.key().toStringRef() != header_key) saved.entries[item.key().toStringRef()] = to_entry(item.value());
  }
  return saved;
}

at::Tensor save_optimizer(const torch::optim::Optimizer& optimizer) {
  // Scratch space, which a step makes again. Its unused places are undefined tensors, on which saving fails.
  for (const auto& [_, state] : optimizer.state()) {
    if (auto* lbfgs = dynamic_cast<torch::optim::LBFGSParamState*>(state.get())) lbfgs->al().reset();
  }
  torch::serialize::OutputArchive archive;
  optimizer.save(archive);
  std::string bytes;
  archive.save_to([&](const void* data, std::size_t size) {
    bytes.append(static_cast<const char*>(data), size);
    return size;
  });
  return copy_of(bytes.data(), bytes.size(), at::kByte);
}

void load_optimizer(torch::optim::Optimizer& optimizer, const at::Tensor& bytes) {
  // The archive names the saving rank's GPU.
  c10::Device device = c10::kCPU;
  for (const auto& group : optimizer.param_groups()) {
    if (!group.params().empty()) device = group.params().front().device();
  }
  torch::serialize::InputArchive archive;
  archive.load_from(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes(), device);
  // load() would keep the state of a parameter for which the archive has none.
  optimizer.state().clear();
  optimizer.load(archive);
}

}  // namespace idist::detail
