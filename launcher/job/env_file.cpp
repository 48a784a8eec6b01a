#include "launcher/job/env_file.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "launcher/job/text_file.hpp"

namespace idistrun::job {
namespace {

[[noreturn]] void reject_line(const Setting& line, std::string_view reason) {
  throw UsageError(fmt::format("{} {}", line.origin, reason));
}

// Whether a shell would replace what starts here.
bool is_expansion(std::string_view text) {
  if (text.starts_with('`')) return true;
  return text.size() > 1 && text[0] == '$' && (text[1] == '{' || text[1] == '(' || is_variable_name(text.substr(1, 1)));
}

std::string read_value(const Setting& line, std::string_view text) {
  const std::string_view start = trimmed(text);
  if (start.starts_with("\xe2\x80\x9c") || start.starts_with("\xe2\x80\x98")) {
    reject_line(line, "the value starts with a typographic quote; use ' around it");
  }
  const char quote = start.starts_with('"') || start.starts_with('\'') ? start.front() : '\0';
  if (quote != 0) text = start.substr(1);
  if (start == "~" || start.starts_with("~/")) {
    reject_line(line,
                "~ is ambiguous, as nothing is expanded here; write the folder out, or put it in '...' to keep ~");
  }
  std::string value;
  for (; !text.empty() && text.front() != quote; text.remove_prefix(1)) {
    if (quote == 0 && (text.starts_with(" #") || text.starts_with("\t#"))) break;
    if (quote != '\'' && is_expansion(text)) {
      reject_line(
          line,
          fmt::format(
              "{0} is ambiguous, as nothing is expanded here; write the value out, or put it in '...' to keep {0}",
              text.front()));
    }
    const bool escape = quote == '"' && text.size() > 1 && text[0] == '\\';
    if (escape && std::string_view("\"\\$`").find(text[1]) != std::string_view::npos) text.remove_prefix(1);
    value += text.front();
  }
  if (quote == 0) return std::string(trimmed(value));
  if (text.empty()) reject_line(line, "the quote is not closed; a value takes one line");
  if (const auto rest = trimmed(text.substr(1)); !rest.empty() && !rest.starts_with('#')) {
    reject_line(line, "text follows the closing quote; put the whole value in one pair of quotes");
  }
  return value;
}

}  // namespace

bool is_variable_name(std::string_view text) {
  const auto fits = [](char c) { return c == '_' || std::isalnum(static_cast<unsigned char>(c)); };
  return !text.empty() && !std::isdigit(static_cast<unsigned char>(text[0])) && std::ranges::all_of(text, fits);
}

Environment parse_env_file(std::string_view bytes, const std::string& path, const Environment& inherited) {
  Environment variables;
  for (const Setting& line : content_lines(bytes, path)) {
    std::string_view text = line.value;
    if (text.starts_with("export ") || text.starts_with("export\t")) text.remove_prefix(text.find_first_of(" \t"));
    const auto equals = text.find('=');
    const std::string name(trimmed(text.substr(0, equals)));
    if (!is_variable_name(name)) reject_line(line, "expected NAME=VALUE, with a name of letters, digits and _");
    if (equals != std::string_view::npos) {
      variables[name] = read_value(line, text.substr(equals + 1));
    } else if (!variables.contains(name) && !inherited.contains(name)) {
      reject_line(line, "there is no = here, and no such variable to pass on; write NAME=VALUE");
    } else if (!variables.contains(name)) {
      variables[name] = inherited.at(name);
    }
  }
  return variables;
}

}  // namespace idistrun::job
