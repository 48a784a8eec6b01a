// Options as the user gave them: still text, each with its origin, so that errors can point there.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "launcher/cli/text.hpp"

namespace idistrun::cli {

using Environment = std::map<std::string, std::string>;

// One line, which names the cause and the remedy.
struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Setting {
  std::string value;
  std::string origin;  // such as "--nnodes", "PET_NNODES" or "job.toml:3: nnodes"

  [[noreturn]] void reject(std::string_view reason) const;
  int integer(int low, int high) const;
  Duration duration() const;
  bool boolean() const;
};

// Empty if the variable is unset or empty.
std::optional<Setting> variable_setting(const Environment& environment, const std::string& name);

// The same as a function, which must not outlive `environment`.
std::function<std::optional<std::string>(const char*)> variables_of(const Environment& environment);

// Names are those of the option table. The getters throw UsageError for a bad value.
class Settings {
 public:
  static Settings from_variables(const Environment& environment);

  void add(std::string_view name, Setting setting);
  void remove(std::string_view name);

  // Takes the options that this lacks.
  void fill_from(const Settings& weaker);

  // The last one given. An empty value counts as none, since scripts pass on variables that are not set.
  std::optional<Setting> find(std::string_view name) const;
  std::vector<Setting> all(std::string_view name) const;

  bool is_on(std::string_view name) const;
  std::string text(std::string_view name, const std::string& fallback = {}) const;

  // One of the option's choices, of which the first is the default.
  std::string choice(std::string_view name) const;

 private:
  std::map<std::string, std::vector<Setting>, std::less<>> given_;
};

}  // namespace idistrun::cli
