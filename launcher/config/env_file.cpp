#include "launcher/config/env_file.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "launcher/config/text_file.hpp"

namespace idistrun::config {
namespace {

constexpr std::string_view gaps = " \t";
constexpr std::string_view use_quotes = "put the whole value in '...'";

// A shell acts on these outside quotes, while dotenv and Docker keep them.
constexpr auto shell_syntax = std::to_array<std::string_view>({";", "\\", "'", "\"", "<", ">", "&&", "||", " &", " |"});
constexpr auto typographic_quotes = std::to_array<std::string_view>({"“", "”", "„", "‘", "’", "«"});
constexpr auto invisible_blanks = std::to_array<std::string_view>({no_break_space, "\u200b", "\u202f"});

bool holds(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

bool starts_with_export(std::string_view text) { return text.starts_with("export ") || text.starts_with("export\t"); }

bool has_export(const std::string& line) { return std::ranges::any_of(cli::split(line, ';'), starts_with_export); }

// Whether a word after the first has the form NAME=.
bool has_second_assignment(std::string_view text) {
  for (auto gap = text.find_first_of(gaps); gap != std::string_view::npos; gap = text.find_first_of(gaps)) {
    text.remove_prefix(gap + 1);
    const auto end = text.find_first_of("= \t");
    if (end != std::string_view::npos && text[end] == '=' && is_variable_name(text.substr(0, end))) return true;
  }
  return false;
}

// A line with `export` is a shell's, and may hold several words and statements. Any other has one NAME=VALUE.
class EnvLine {
 public:
  explicit EnvLine(const cli::Setting& line) : line_(line), rest_(line.value), is_shells_(has_export(line.value)) {}

  void read_into(cli::Environment& variables, const cli::Environment& inherited) {
    for (bool is_first = true; !rest_.empty() && !rest_.starts_with('#'); is_first = false) {
      if (starts_with_export(rest_)) rest_ = cli::trimmed(rest_.substr(rest_.find_first_of(gaps)));
      const std::string name(take(rest_.find_first_of("=; \t")));
      if (!is_variable_name(name)) reject_word(is_first);
      if (is_first && !rest_.starts_with('=') && cli::trimmed(rest_).starts_with('=')) {
        is_shells_ = false;
        rest_ = cli::trimmed(rest_);
      }
      if (rest_.starts_with('=')) {
        take(1);
        variables[name] = read_value();
      } else if (!is_shells_ && !is_over()) {
        reject_word(is_first);
      } else if (inherited.contains(name)) {
        variables.emplace(name, inherited.at(name));
      } else if (!variables.contains(name)) {
        if (!is_first) reject_word(is_first);
        reject("there is no = here, and no such variable to pass on; write NAME=VALUE");
      }
      end_word();
    }
  }

 private:
  [[noreturn]] void reject(std::string_view reason) const {
    throw cli::UsageError(fmt::format("{} {}", line_.origin, reason));
  }

  [[noreturn]] void reject_word(bool is_first) const {
    if (is_first) reject("expected NAME=VALUE, with a name of letters, digits and _; no command is run here");
    reject(fmt::format("what follows the value is not NAME=VALUE; remove it, or {}", use_quotes));
  }

  [[noreturn]] void reject_expansion(char sign) const {
    reject(fmt::format("{0} is ambiguous, as nothing is expanded here; write the value out, or {1} to keep {0}", sign,
                       use_quotes));
  }

  std::string_view take(std::size_t length) {
    const std::string_view taken = rest_.substr(0, length);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  // A comment starts only after a blank.
  bool is_over() const { return rest_.empty() || (!rest_.starts_with('#') && cli::trimmed(rest_).starts_with('#')); }

  void end_word() {
    if (!is_over() && (!is_shells_ || !holds("; \t", rest_.substr(0, 1)))) {
      reject(
          "text follows the closing quote; put the whole value in one pair of quotes, and each name on its own line");
    }
    rest_ = cli::trimmed(rest_);
    if (!rest_.starts_with(';')) return;
    take(1);
    // A list such as 7.0;8.0 or a=1;b=2 was meant as one value.
    if (!rest_.empty() && !holds(gaps, rest_.substr(0, 1)) && !starts_with_export(rest_)) {
      reject(fmt::format("; is ambiguous; add a blank after it, or {}", use_quotes));
    }
    rest_ = cli::trimmed(rest_);
  }

  std::string read_value() {
    const std::string_view start = is_shells_ ? rest_ : cli::trimmed(rest_);
    if (start.starts_with('"') || start.starts_with('\'')) {
      rest_ = start;
      return read_quoted(take(1).front());
    }
    const std::string_view text =
        take(is_shells_ ? rest_.find_first_of("; \t") : std::min(rest_.find(" #"), rest_.find("\t#")));
    check_unquoted(cli::trimmed(text));
    if (has_second_assignment(text)) {
      reject(fmt::format("this may set one name or several; give each its own line, or {}", use_quotes));
    }
    return std::string(cli::trimmed(text));
  }

  std::string read_quoted(char quote) {
    std::string value;
    while (!rest_.empty() && !rest_.starts_with(quote)) {
      if (quote == '"' && starts_with_expansion(rest_)) reject_expansion(rest_.front());
      if (quote == '"' && rest_.starts_with('\\') && holds("\"\\$`", rest_.substr(1, 1))) take(1);
      value += take(1);
    }
    if (take(1).empty()) reject("the quote is not closed; a value takes one line");
    return value;
  }

  void check_unquoted(std::string_view value) const {
    for (std::string_view rest = value; !rest.empty(); rest.remove_prefix(1)) {
      if (starts_with_expansion(rest)) reject_expansion(rest.front());
    }
    if (value.starts_with('~') || holds(value, ":~")) reject_expansion('~');
    if (value.starts_with('(')) reject_expansion('(');
    if (is_shells_ && holds(value, "{") && (holds(value, ",") || holds(value, ".."))) reject_expansion('{');
    for (const std::string_view sign : shell_syntax) {
      if (holds(value, sign)) {
        reject(fmt::format("a shell would act on {}, and dotenv would keep it; remove it, or put the value in quotes",
                           cli::trimmed(sign)));
      }
    }
    if (std::ranges::any_of(typographic_quotes, [&](std::string_view quote) { return value.starts_with(quote); })) {
      reject("the value starts with a typographic quote; use ' around it");
    }
    if (std::ranges::any_of(invisible_blanks, [&](std::string_view blank) { return holds(value, blank); })) {
      reject(fmt::format("the value holds a no-break or zero-width space; remove it, or {}", use_quotes));
    }
  }

  const cli::Setting& line_;
  std::string_view rest_;
  bool is_shells_;
};

}  // namespace

bool is_variable_name(std::string_view text) {
  const auto fits = [](char c) { return c == '_' || std::isalnum(static_cast<unsigned char>(c)); };
  return !text.empty() && !std::isdigit(static_cast<unsigned char>(text[0])) && std::ranges::all_of(text, fits);
}

cli::Environment parse_env_file(std::string_view bytes, const std::string& path, const cli::Environment& inherited) {
  cli::Environment variables;
  for (const cli::Setting& line : content_lines(bytes, path)) EnvLine(line).read_into(variables, inherited);
  return variables;
}

}  // namespace idistrun::config
