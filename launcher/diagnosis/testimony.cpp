#include "launcher/diagnosis/testimony.hpp"

#include <nlohmann/json.hpp>

namespace idistrun::diagnosis {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PythonException::Frame, function, file, line, source)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PythonException, text, frames)

std::optional<UncaughtException> parse_exception(std::string_view json) try {
  const auto told = nlohmann::json::parse(json);
  UncaughtException exception{
      .origin = told.at("origin"), .was_waiting = told.at("was_waiting"), .was_caught = told.at("was_caught")};
  if (told.at("microseconds").is_number_integer()) exception.microseconds = told.at("microseconds");
  exception.ended_waiting = told.value("ended_waiting", false);
  if (told.contains("last")) exception.last = told.at("last").get<PythonException>();
  return exception;
} catch (const nlohmann::json::exception&) {
  return std::nullopt;
}

}  // namespace idistrun::diagnosis
