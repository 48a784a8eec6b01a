// A safetensors file is the length of a header in 8 bytes, the header in JSON, and the tensors' bytes with no gaps.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "runtime/base/bytes.hpp"
#include "runtime/training/weights/formats.hpp"

namespace idist::detail {
namespace {

// The format's own limit.
constexpr std::uint64_t largest_header = 100'000'000;
constexpr const char* metadata_key = "__metadata__";

using DtypeName = std::pair<std::string_view, at::ScalarType>;
constexpr std::array<DtypeName, 19> dtypes{{
    {"F64", at::kDouble},
    {"F32", at::kFloat},
    {"F16", at::kHalf},
    {"BF16", at::kBFloat16},
    {"C64", at::kComplexFloat},
    {"I64", at::kLong},
    {"I32", at::kInt},
    {"I16", at::kShort},
    {"I8", at::kChar},
    {"BOOL", at::kBool},
    {"U64", at::kUInt64},
    {"U32", at::kUInt32},
    {"U16", at::kUInt16},
    {"U8", at::kByte},
    {"F8_E4M3", at::kFloat8_e4m3fn},
    {"F8_E5M2", at::kFloat8_e5m2},
    {"F8_E8M0", at::kFloat8_e8m0fnu},
    {"F8_E4M3FNUZ", at::kFloat8_e4m3fnuz},
    {"F8_E5M2FNUZ", at::kFloat8_e5m2fnuz},
}};

}  // namespace

bool is_safetensors(std::string_view bytes) { return bytes.size() > 8 && bytes[8] == '{' && bytes[7] == '\0'; }

Weights read_safetensors(const MappedFile& file) try {
  ByteReader reader(file.bytes());
  const std::string_view header = reader.take(reader.number(8)), data = reader.rest();
  if (header.size() > largest_header) {
    throw CheckpointError(
        c10::str("its header has ", header.size(), " bytes, and the limit is ", largest_header, "; save it in shards"));
  }
  Weights weights;
  std::vector<std::pair<std::uint64_t, std::uint64_t>> ranges;
  const auto entries = nlohmann::json::parse(header);
  for (const auto& [name, entry] : entries.items()) {
    if (name == metadata_key) continue;
    const auto [begin, end] =
        ranges.emplace_back(entry.at("data_offsets").get<std::pair<std::uint64_t, std::uint64_t>>());
    const std::string_view bytes = ByteReader(data, begin).take(end - begin);
    const auto* dtype = std::ranges::find(dtypes, entry.at("dtype").get<std::string>(), &DtypeName::first);
    at::Tensor& tensor = weights[name];
    if (dtype == dtypes.end()) continue;
    tensor = tensor_in(file, bytes, dtype->second, entry.at("shape"));
    if (tensor.nbytes() != bytes.size()) throw Damaged("the shape of '" + name + "' does not fit its bytes");
  }
  std::ranges::sort(ranges);
  std::uint64_t covered = 0;
  for (const auto& [begin, end] : ranges) {
    if (begin != std::exchange(covered, end)) throw Damaged("its tensors overlap, or leave a gap");
  }
  if (covered != data.size()) throw Damaged("it goes on after its last tensor");
  return weights;
} catch (const nlohmann::json::exception&) {
  throw Damaged("its header is not valid");
}

void write_safetensors(const Weights& weights, const ByteSink& sink) {
  // The widest first, so that each is aligned.
  NamedTensors ordered(weights.begin(), weights.end());
  for (const auto& [name, tensor] : ordered) {
    const bool has_dtype = tensor.defined() && std::ranges::count(dtypes, tensor.scalar_type(), &DtypeName::second) > 0;
    if (has_dtype && tensor.layout() == at::kStrided && name != metadata_key) continue;
    throw CheckpointError(c10::str("safetensors cannot hold '", name, "', which is ", tensor.toString(),
                                   "; convert it, or leave it out"));
  }
  std::ranges::stable_sort(ordered, std::greater(), [](const auto& each) { return each.second.element_size(); });

  nlohmann::json entries{{metadata_key, {{"format", "pt"}}}};
  std::size_t offset = 0;
  for (const auto& [name, tensor] : ordered) {
    entries[name] = {{"dtype", std::ranges::find(dtypes, tensor.scalar_type(), &DtypeName::second)->first},
                     {"shape", tensor.sizes().vec()},
                     {"data_offsets", {offset, offset + tensor.nbytes()}}};
    offset += tensor.nbytes();
  }
  std::string header = entries.dump();
  header.resize((header.size() + 7) / 8 * 8, ' ');
  sink(bytes_of(std::uint64_t{header.size()}) + header);
  for (const auto& [_, tensor] : ordered) {
    const at::Tensor plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous();
    sink({static_cast<const char*>(plain.const_data_ptr()), plain.nbytes()});
  }
}

}  // namespace idist::detail
