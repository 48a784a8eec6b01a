// JSON values travel as CBOR, which unlike JSON text keeps NaN, binary values and strings that are not UTF-8.
#include <idist/detail/encoding.hpp>

namespace idist::detail {

at::Tensor encode_json(const nlohmann::json& value) {
  const std::vector<std::uint8_t> bytes = nlohmann::json::to_cbor(value);
  return copy_of(bytes.data(), bytes.size(), at::kByte);
}

nlohmann::json decode_json(const at::Tensor& encoded) {
  const auto* bytes = encoded.const_data_ptr<std::uint8_t>();
  return nlohmann::json::from_cbor(bytes, bytes + encoded.numel(), /*strict=*/true, /*allow_exceptions=*/true,
                                   nlohmann::json::cbor_tag_handler_t::store);
}

}  // namespace idist::detail
