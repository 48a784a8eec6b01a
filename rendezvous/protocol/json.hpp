// Writes and reads the structs of fields.hpp as JSON values.
#pragma once

#include <algorithm>
#include <boost/describe/members.hpp>
#include <boost/mp11/algorithm.hpp>
#include <nlohmann/json.hpp>
#include <optional>
#include <ranges>
#include <string>
#include <variant>

#include "rendezvous/protocol/codec.hpp"
#include "rendezvous/protocol/fields.hpp"

namespace idistrun::membership::wire {

inline constexpr Duration longest_duration{std::int64_t{1} << 41};  // 69 years

template <class T>
using Fields = boost::describe::describe_members<T, boost::describe::mod_public>;
template <class T>
concept Struct = boost::describe::has_describe_members<T>::value;
template <class T>
concept List = std::ranges::range<T> && !std::same_as<T, std::string>;
template <class T>
concept Optional = boost::mp11::mp_similar<T, std::optional<int>>::value;
template <class T>
concept Variant = boost::mp11::mp_similar<T, std::variant<int>>::value;

// Workers' output and file names need not be UTF-8. Bytes that are not are replaced.
template <class Json = nlohmann::json>
std::string json_text(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// A variant is its alternative's object, with the name of that as "type".
template <class T>
nlohmann::json write(const T& value) {
  nlohmann::json json;
  if constexpr (Struct<T>) {
    json = nlohmann::json::object();
    boost::mp11::mp_for_each<Fields<T>>([&](auto field) { json[field.name] = wire::write(value.*field.pointer); });
  } else if constexpr (Variant<T>) {
    std::visit([&](const auto& each) { (json = wire::write(each))["type"] = type_name(&each); }, value);
  } else if constexpr (List<T>) {
    json = nlohmann::json::array();
    for (const auto& item : value) json.push_back(wire::write(item));
  } else if constexpr (Optional<T>) {
    if (value) json = wire::write(*value);
  } else if constexpr (std::same_as<T, Duration>) {
    json = std::min(value, longest_duration).count();
  } else {
    json = value;
  }
  return json;
}

[[noreturn]] inline void refuse(std::string_view name) {
  throw ProtocolError("it sent an impossible " + std::string(name));
}

inline std::int64_t number(const nlohmann::json& json, std::string_view name, std::int64_t low, std::int64_t high) {
  if (!json.is_number_integer() || json.get<double>() < static_cast<double>(low) ||
      json.get<double>() > static_cast<double>(high)) {
    refuse(name);
  }
  return json.get<std::int64_t>();
}

// `value` must be fresh: a missing field keeps its default. Throws ProtocolError, or nlohmann::json::exception.
template <class T>
void read(const nlohmann::json& json, T& value, std::string_view name = "message", FieldRange range = {}) {
  if constexpr (Struct<T>) {
    if (!json.is_object()) refuse(name);
    boost::mp11::mp_for_each<Fields<T>>([&]<class Field>(Field /*field*/) {
      constexpr FieldRange own_range = range_of<T>(Field::name);
      if (json.contains(Field::name)) wire::read(json.at(Field::name), value.*Field::pointer, Field::name, own_range);
    });
    if (!is_consistent(value)) refuse(name);
  } else if constexpr (Variant<T>) {
    const auto& type = json.at("type").get_ref<const std::string&>();
    bool is_known = false;
    boost::mp11::mp_for_each<boost::mp11::mp_transform<std::add_pointer_t, T>>([&]<class Each>(Each* tag) {
      if (type != type_name(tag)) return;
      is_known = true;
      wire::read(json, value.template emplace<Each>(), type);
    });
    if (!is_known) throw ProtocolError("it sent a message of an unknown type");
  } else if constexpr (List<T>) {
    for (const nlohmann::json& each : json.get_ref<const nlohmann::json::array_t&>()) {
      typename T::value_type item{};
      wire::read(each, item, name, range);
      value.insert(value.end(), std::move(item));
    }
  } else if constexpr (Optional<T>) {
    if (!json.is_null()) wire::read(json, value.emplace(), name, range);
  } else if constexpr (std::same_as<T, Duration>) {
    value = Duration(number(json, name, 0, longest_duration.count()));
  } else if constexpr (std::is_enum_v<T>) {
    value = static_cast<T>(number(json, name, 0, static_cast<int>(last_of(value))));
  } else if constexpr (std::same_as<T, int>) {
    value = static_cast<int>(number(json, name, std::min(range.low, value), range.high));
  } else if constexpr (std::same_as<T, std::int64_t> || std::same_as<T, std::uint64_t>) {
    if (!json.is_number_integer()) refuse(name);
    json.get_to(value);
  } else {
    json.get_to(value);
  }
}

}  // namespace idistrun::membership::wire
