#include "launcher/events/log_line.hpp"

#include <algorithm>
#include <boost/describe/enum_from_string.hpp>
#include <boost/describe/enum_to_string.hpp>
#include <boost/describe/members.hpp>
#include <boost/mp11/algorithm.hpp>
#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>
#include <type_traits>

#include "rendezvous/protocol/json.hpp"

namespace idistrun::events {
namespace {

namespace reflect = boost::describe;
using boost::mp11::mp_for_each;
using nlohmann::ordered_json;

template <typename T>
using Members = reflect::describe_members<T, reflect::mod_public>;
template <typename T>
concept Optional = requires(T value) { value.has_value(); };

template <typename T>
ordered_json to_log(const T& value) {
  if constexpr (Optional<T>) {
    return value ? to_log(*value) : ordered_json();
  } else if constexpr (std::is_enum_v<T>) {
    return reflect::enum_to_string(value, "");
  } else if constexpr (reflect::has_describe_members<T>::value) {
    ordered_json object;
    mp_for_each<Members<T>>([&](auto member) { object[member.name] = to_log(value.*member.pointer); });
    return object;
  } else {
    return value;
  }
}

// Numbers are clamped, so that no sum of them can overflow.
template <typename T>
void from_log(const nlohmann::json& json, T& value) {
  if constexpr (Optional<T>) {
    if (!json.is_null()) from_log(json, value.emplace());
  } else if constexpr (std::is_enum_v<T>) {
    if (json.is_string()) reflect::enum_from_string(json.get<std::string>().c_str(), value);
  } else if constexpr (reflect::has_describe_members<T>::value) {
    mp_for_each<Members<T>>([&](auto member) {
      if (const auto found = json.find(member.name); found != json.end()) from_log(*found, value.*member.pointer);
    });
  } else if constexpr (std::is_same_v<T, std::string>) {
    if (json.is_string()) json.get_to(value);
  } else if constexpr (std::is_same_v<T, std::map<std::string, double>>) {
    if (!json.is_object()) return;
    for (const auto& item : json.items()) {
      value[item.key()] = item.value().is_number() ? item.value().template get<double>() : std::nan("");
    }
  } else if constexpr (std::is_same_v<T, bool>) {
    value = json == true;
  } else if (json.is_number()) {
    value = static_cast<T>(std::clamp(json.get<double>(), 0.0, std::is_same_v<T, int> ? 1e9 : 1e15));
  }
}

}  // namespace

std::string encode_line(const JobEvent& event, const std::string& host, const std::string& run_id) {
  const auto now = std::chrono::floor<std::chrono::microseconds>(std::chrono::system_clock::now().time_since_epoch());
  const char* name = std::visit([](const auto& each) { return each.name; }, event);
  ordered_json line = to_log(LogLine{log_version, std::chrono::duration<double>(now).count(), name, host, run_id});
  line.update(std::visit([](const auto& each) { return to_log(each); }, event));
  return membership::wire::json_text(line) + "\n";
}

LogLine decode_line(std::string_view text) {
  const auto json = nlohmann::json::parse(text, nullptr, false);
  LogLine line{.has_cause = json.contains("cause")};
  from_log(json, line);
  mp_for_each<JobEvent>([&](auto event) {
    if (line.event != event.name) return;
    from_log(json, event);
    line.body = std::move(event);
  });
  return line;
}

}  // namespace idistrun::events
