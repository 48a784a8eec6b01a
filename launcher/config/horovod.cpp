// horovodrun's options that only set a variable, and its YAML file of them.
#include <fmt/format.h>
#include <yaml.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <climits>
#include <cmath>
#include <memory>
#include <utility>

#include "launcher/config/config_file.hpp"
#include "launcher/config/text_file.hpp"

namespace idistrun::config {
namespace {

enum class ValueType { on_off, inverted, count, megabytes, number, fraction, text, level };

struct TuningOption {
  std::string_view option;
  std::string_view variable;
  ValueType type;
  std::string_view key;    // in the YAML file
  std::string_view needs;  // the option without which it is not set
};

constexpr auto tuning_options = std::to_array<TuningOption>({
    {"fusion-threshold-mb", "HOROVOD_FUSION_THRESHOLD", ValueType::megabytes, "params.fusion_threshold_mb"},
    {"cycle-time-ms", "HOROVOD_CYCLE_TIME", ValueType::number, "params.cycle_time_ms"},
    {"cache-capacity", "HOROVOD_CACHE_CAPACITY", ValueType::count, "params.cache_capacity"},
    {"hierarchical-allreduce", "HOROVOD_HIERARCHICAL_ALLREDUCE", ValueType::on_off, "params.hierarchical_allreduce"},
    {"hierarchical-allgather", "HOROVOD_HIERARCHICAL_ALLGATHER", ValueType::on_off, "params.hierarchical_allgather"},
    {"torus-allreduce", "HOROVOD_TORUS_ALLREDUCE", ValueType::on_off, "params.torus_allreduce"},
    {"autotune", "HOROVOD_AUTOTUNE", ValueType::on_off, "autotune.enabled"},
    {"autotune-log-file", "HOROVOD_AUTOTUNE_LOG", ValueType::text, "autotune.log_file", "autotune"},
    {"autotune-warmup-samples", "HOROVOD_AUTOTUNE_WARMUP_SAMPLES", ValueType::count, "autotune.warmup_samples",
     "autotune"},
    {"autotune-steps-per-sample", "HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE", ValueType::count, "autotune.steps_per_sample",
     "autotune"},
    {"autotune-bayes-opt-max-samples", "HOROVOD_AUTOTUNE_BAYES_OPT_MAX_SAMPLES", ValueType::count,
     "autotune.bayes_opt_max_samples", "autotune"},
    {"autotune-gaussian-process-noise", "HOROVOD_AUTOTUNE_GAUSSIAN_PROCESS_NOISE", ValueType::fraction,
     "autotune.gaussian_process_noise", "autotune"},
    {"timeline-filename", "HOROVOD_TIMELINE", ValueType::text, "timeline.filename"},
    {"timeline-mark-cycles", "HOROVOD_TIMELINE_MARK_CYCLES", ValueType::on_off, "timeline.mark_cycles",
     "timeline-filename"},
    {"stall-check", "HOROVOD_STALL_CHECK_DISABLE", ValueType::inverted, "stall_check.enabled"},
    {"stall-check-warning-time-seconds", "HOROVOD_STALL_CHECK_TIME_SECONDS", ValueType::count,
     "stall_check.warning_time_seconds"},
    {"stall-check-shutdown-time-seconds", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", ValueType::count,
     "stall_check.shutdown_time_seconds"},
    {"mpi-threads-disable", "HOROVOD_MPI_THREADS_DISABLE", ValueType::on_off, "library_options.mpi_threads_disable"},
    {"num-nccl-streams", "HOROVOD_NUM_NCCL_STREAMS", ValueType::count, "library_options.num_nccl_streams"},
    {"thread-affinity", "HOROVOD_THREAD_AFFINITY", ValueType::text, "library_options.thread_affinity"},
    {"gloo-timeout-seconds", "HOROVOD_GLOO_TIMEOUT_SECONDS", ValueType::count, "library_options.gloo_timeout_seconds"},
    {"tcp", "NCCL_IB_DISABLE", ValueType::on_off},
    {"log-level", "HOROVOD_LOG_LEVEL", ValueType::level, "logging.level"},
    {"log-hide-timestamp", "HOROVOD_LOG_HIDE_TIME", ValueType::on_off, "logging.hide_timestamp"},
    {"log-with-timestamp", "HOROVOD_LOG_HIDE_TIME", ValueType::inverted, "logging.with_timestamp"},
    {"log-without-timestamp", "HOROVOD_LOG_HIDE_TIME", ValueType::on_off},
});

std::string checked_number(const cli::Setting& setting, double most, std::string_view expected) {
  const std::string_view text = cli::trimmed(setting.value);
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end() || std::isnan(number) || number < 0 || number > most) {
    setting.reject(expected);
  }
  return std::string(text);
}

std::string value_of(const TuningOption& tuning, const cli::Settings& settings) {
  const cli::Setting setting = *settings.find(tuning.option);
  switch (tuning.type) {
    case ValueType::on_off:
    case ValueType::inverted:
      return setting.boolean() == (tuning.type == ValueType::on_off) ? "1" : "0";
    case ValueType::count:
      return std::to_string(setting.integer(0, INT_MAX));
    case ValueType::megabytes:
      return std::to_string(std::int64_t{setting.integer(0, INT_MAX)} << 20);
    case ValueType::number:
      return checked_number(setting, INT_MAX, "expected a number from 0 up");
    case ValueType::fraction:
      return checked_number(setting, 1, "expected a number from 0 to 1");
    case ValueType::level:
      return settings.choice(tuning.option);
    case ValueType::text:
      break;
  }
  return setting.value;
}

void require_first(const cli::Settings& settings, std::string_view option, const cli::Setting& setting) {
  if (const auto earlier = settings.find(option)) setting.reject("also set at " + earlier->origin + "; keep one");
}

void add_key(cli::Settings& settings, const std::string& key, const cli::Setting& setting) {
  if (key.find(no_break_space) != std::string::npos) setting.reject("the key holds a no-break space; use a plain one");
  if (setting.value.empty() || setting.value == "~" || cli::lower_case(setting.value) == "null") return;
  if (setting.value.find('\0') != std::string::npos) setting.reject("a variable cannot hold that");
  if (key == "controller") {
    const std::string name = cli::lower_case(setting.value);
    if (name != "gloo" && name != "mpi") setting.reject("expected gloo or mpi");
    require_first(settings, "gloo", setting);
    require_first(settings, "mpi", setting);
    return settings.add(name, {"true", setting.origin});
  }
  if (key == "library_options.ccl_bgt_affinity") {  // its older name
    return add_key(settings, "library_options.thread_affinity", setting);
  }
  const auto tuning = std::ranges::find(tuning_options, key, &TuningOption::key);
  if (key.empty() || tuning == tuning_options.end())
    throw cli::UsageError(setting.origin + ": horovodrun has no such setting");
  require_first(settings, tuning->option, setting);
  if (tuning->type == ValueType::text) require_literal_path(setting);
  const bool is_whole_number = tuning->type == ValueType::count || tuning->type == ValueType::megabytes;
  if (is_whole_number && setting.value.size() > 1 && setting.value.starts_with('0')) {
    setting.reject("YAML takes a leading 0 for octal; write the number without it");
  }
  settings.add(tuning->option, setting);
}

}  // namespace

cli::Environment horovod_tuning(const cli::Settings& settings) {
  cli::Environment variables;
  for (const TuningOption& tuning : tuning_options) {
    if (!settings.find(tuning.option)) continue;
    const std::string value = value_of(tuning, settings);
    const auto needed = tuning.needs.empty() ? std::nullopt : settings.find(tuning.needs);
    const bool applies = tuning.needs.empty() || (needed && (tuning.needs != "autotune" || needed->boolean()));
    if (applies) variables[std::string(tuning.variable)] = value;
  }
  return variables;
}

cli::Settings parse_horovod_config(std::string_view bytes, const std::string& path) {
  const std::string text = decode_text(bytes, path);
  yaml_parser_t parser;
  if (yaml_parser_initialize(&parser) == 0) throw std::bad_alloc();
  const std::unique_ptr<yaml_parser_t, void (*)(yaml_parser_t*)> owner(&parser, yaml_parser_delete);
  yaml_parser_set_input_string(&parser, reinterpret_cast<const unsigned char*>(text.data()), text.size());

  cli::Settings settings;
  std::string section;
  std::optional<std::string> key;
  int depth = 0;
  for (yaml_event_t event; yaml_parser_parse(&parser, &event) != 0;) {
    const std::unique_ptr<yaml_event_t, void (*)(yaml_event_t*)> held(&event, yaml_event_delete);
    const std::string line = fmt::format("{}:{}:", path, event.start_mark.line + 1);
    if (event.type == YAML_STREAM_END_EVENT) return settings;
    if (event.type == YAML_MAPPING_START_EVENT && (depth == 0 || (depth == 1 && key))) {
      if (++depth == 2) section = *std::exchange(key, std::nullopt) + ".";
    } else if (event.type == YAML_MAPPING_END_EVENT) {
      --depth;
      section.clear();
    } else if (event.type == YAML_SCALAR_EVENT && (depth > 0 || event.data.scalar.length == 0)) {
      const std::string word(reinterpret_cast<const char*>(event.data.scalar.value), event.data.scalar.length);
      const auto* tag = reinterpret_cast<const char*>(event.data.scalar.tag);
      if (tag && !std::string_view(tag).starts_with("tag:yaml.org,2002:")) {
        throw cli::UsageError(line + " a tag such as !ENV has no meaning here; write the value out");
      }
      if (key) add_key(settings, section + *key, {word, fmt::format("{} {}{}", line, section, *key)});
      key = key || depth == 0 ? std::nullopt : std::optional(word);
    } else if (event.type > YAML_DOCUMENT_END_EVENT) {
      throw cli::UsageError(line + " expected sections such as params:, each with lines such as cycle_time_ms: 5");
    }
  }
  const auto before = std::string_view(text).substr(0, parser.problem_offset);
  const std::size_t number =
      parser.error == YAML_READER_ERROR ? std::ranges::count(before, '\n') : parser.problem_mark.line;
  throw cli::UsageError(
      fmt::format("{}:{}: not valid YAML: {}", path, number + 1, parser.problem ? parser.problem : ""));
}

}  // namespace idistrun::config
