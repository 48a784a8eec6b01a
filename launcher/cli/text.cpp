#include "launcher/cli/text.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>

namespace idistrun::cli {
namespace {

constexpr std::string_view blanks = " \t\r\n";
constexpr double longest_duration_seconds = 10 * 366 * 86400.0;

bool is_name_character(char c) { return c == '_' || std::isalnum(static_cast<unsigned char>(c)); }
bool is_control(char c) { return std::iscntrl(static_cast<unsigned char>(c)) != 0; }

std::string shell_word(const std::string& word) {
  const auto is_plain = [](char c) {
    return is_name_character(c) || std::string_view("-./:,=@%+").find(c) != std::string_view::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return word;
  // $'...' keeps a word with a newline or an escape sequence on one harmless line.
  const bool escaped = std::ranges::any_of(word, is_control);
  std::string quoted = escaped ? "$'" : "'";
  for (const char c : word) {
    if (is_control(c)) {
      quoted += fmt::format("\\{:03o}", static_cast<int>(c));
    } else if (escaped && (c == '\'' || c == '\\')) {
      quoted += {'\\', c};
    } else {
      quoted += c == '\'' ? std::string_view("'\\''") : std::string_view(&c, 1);
    }
  }
  return quoted + "'";
}

}  // namespace

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
  return text.substr(0, text.find_last_not_of(blanks) + 1);
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> pieces;
  if (trimmed(text).empty()) return pieces;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t end = std::min(text.find(separator, start), text.size());
    pieces.emplace_back(trimmed(text.substr(start, end - start)));
    start = end + 1;
  }
  return pieces;
}

std::optional<int> parse_integer(std::string_view text, int low, int high) {
  text = trimmed(text);
  if (text.starts_with('+')) text.remove_prefix(1);
  int value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || value < low || value > high) return std::nullopt;
  return value;
}

std::optional<Duration> parse_duration(std::string_view text) {
  static const std::map<std::string_view, double> units{{"", 1}, {"s", 1}, {"m", 60}, {"h", 3600}, {"d", 86400}};
  text = trimmed(text);
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  const auto unit = units.find(std::string_view(end, text.end()));
  if (error != std::errc() || unit == units.end()) return std::nullopt;
  const double seconds = number * unit->second;
  if (!std::isfinite(seconds) || seconds < 0) return std::nullopt;
  return Duration(std::llround(std::min(seconds, longest_duration_seconds) * 1000));
}

std::string substitute(std::string_view text, const std::map<std::string, std::string>& values) {
  std::string result;
  while (!text.empty()) {
    std::size_t taken = text.starts_with("$$") ? 2 : 1;
    std::string_view replacement = text.substr(0, taken);
    for (auto value = values.begin(); text.front() == '$' && value != values.end(); ++value) {
      const std::string bare = "$" + value->first, braced = "${" + value->first + "}";
      const bool is_bare =
          text.starts_with(bare) && (text.size() == bare.size() || !is_name_character(text[bare.size()]));
      if (is_bare || text.starts_with(braced)) {
        taken = is_bare ? bare.size() : braced.size();
        replacement = value->second;
      }
    }
    result += replacement;
    text.remove_prefix(taken);
  }
  return result;
}

std::string shell_line(const std::vector<std::string>& words) {
  std::string line;
  for (const std::string& word : words) line += (line.empty() ? "" : " ") + shell_word(word);
  return line;
}

}  // namespace idistrun::cli
