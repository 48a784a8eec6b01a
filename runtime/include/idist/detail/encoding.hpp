// How numbers, text and JSON types turn into tensors and back. Not part of the API.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/functional.h>

#include <bit>
#include <concepts>
#include <idist/detail/transport.hpp>
#include <idist/error.hpp>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#pragma GCC visibility push(default)
namespace idist::detail {

template <class T>
concept Number = (std::integral<T> && sizeof(T) <= 8) || std::same_as<T, float> || std::same_as<T, double>;
template <class T>
concept Text = std::same_as<T, std::string> || std::same_as<T, std::string_view> ||
               std::same_as<std::decay_t<T>, const char*> || std::same_as<std::decay_t<T>, char*>;
template <class T>
concept Value = Number<T> || Text<T> || std::is_constructible_v<nlohmann::json, const T&>;

// The type in which a T arrives.
template <class T>
using Owned = std::conditional_t<Text<T>, std::string, T>;

template <class T>
inline constexpr Encoding encoding_of = Number<T> ? Encoding::Number
                                        : Text<T> ? Encoding::Text
                                                  : Encoding::Json;

template <class T>
constexpr at::ScalarType dtype_of() {
  if constexpr (!Number<T>) {
    return at::kByte;
  } else if constexpr (std::integral<T> && !std::same_as<T, bool>) {
    constexpr at::ScalarType by_width[2][4] = {{at::kByte, at::kUInt16, at::kUInt32, at::kUInt64},
                                               {at::kChar, at::kShort, at::kInt, at::kLong}};
    return by_width[std::is_signed_v<T>][std::countr_zero(sizeof(T))];
  } else {
    return c10::CppTypeToScalarType<T>::value;
  }
}

at::Tensor encode_json(const nlohmann::json& value);
nlohmann::json decode_json(const at::Tensor& encoded);

template <class T>
at::Tensor encode(const T& value) {
  if constexpr (Number<T>) {
    return copy_of(&value, sizeof value, dtype_of<T>());
  } else if constexpr (Text<T>) {
    const std::string_view text = value;
    return copy_of(text.data(), text.size(), at::kByte);
  } else {
    return encode_json(nlohmann::json(value));
  }
}

template <class T>
T decode(const at::Tensor& encoded) {
  if constexpr (Number<T>) {
    return *static_cast<const T*>(encoded.const_data_ptr());
  } else if constexpr (Text<T>) {
    return T(static_cast<const char*>(encoded.const_data_ptr()), encoded.nbytes());
  } else {
    try {
      return decode_json(encoded).template get<T>();
    } catch (const nlohmann::json::exception& error) {
      throw MismatchError(std::string("another rank sent a value of another type: ") + error.what());
    }
  }
}

template <class T>
std::vector<at::Tensor> encode_each(const std::vector<T>& values) {
  return c10::fmap(values, encode<T>);
}

template <class T>
std::vector<T> decode_each(const std::vector<at::Tensor>& encoded) {
  return c10::fmap(encoded, decode<T>);
}

template <class T>
inline constexpr ValueType type_of{encoding_of<T>, dtype_of<T>()};

}  // namespace idist::detail
#pragma GCC visibility pop
