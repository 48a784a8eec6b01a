// JSON that holds workers' text, which need not be UTF-8.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace idistrun::diagnosis {

// Bytes that are no UTF-8 are replaced.
template <typename Json = nlohmann::json>
std::string json_text(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace idistrun::diagnosis
