// Reading and writing the small pieces of text that options are made of.
#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace idistrun::cli {

using Duration = std::chrono::milliseconds;

std::string_view trimmed(std::string_view text);

std::string lower_case(std::string_view text);

// The trimmed pieces; none for a blank text.
std::vector<std::string> split(std::string_view text, char separator);

std::optional<int> parse_integer(std::string_view text, int low, int high);

// Seconds, or a number with s, m, h or d; at most ten years.
std::optional<Duration> parse_duration(std::string_view text);

// Replaces $name and ${name} for the given names only. All else stays as it is, $$ included.
std::string substitute(std::string_view text, const std::map<std::string, std::string>& values);

// One line that a shell splits into exactly these words.
std::string shell_line(const std::vector<std::string>& words);

}  // namespace idistrun::cli
