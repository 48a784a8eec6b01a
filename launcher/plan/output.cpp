// Where the workers' output goes, with which prefixes, and who reads stdin.
#include <climits>

#include "launcher/plan/plan.hpp"

namespace idistrun::plan {
namespace {

// For each local rank, the streams that --redirects or --tee names, as a sum of Stream values.
std::vector<int> streams_by_rank(const std::optional<cli::Setting>& setting, int workers) {
  if (!setting) return std::vector(workers, 0);
  if (const auto all = cli::parse_integer(setting->value, 0, 3)) return std::vector(workers, *all);
  std::vector<int> streams(workers, 0);
  for (const std::string& entry : cli::split(setting->value, ',')) {
    const auto pair = cli::split(entry, ':');
    const auto rank = pair.size() == 2 ? cli::parse_integer(pair[0], 0, INT_MAX) : std::nullopt;
    const auto chosen = rank ? cli::parse_integer(pair[1], 0, 3) : std::nullopt;
    if (!chosen) setting->reject("expected 0 (none), 1 (stdout), 2 (stderr) or 3 (both), or pairs such as 0:1,1:3");
    if (*rank < workers) streams[*rank] = *chosen;
  }
  return streams;
}

std::vector<bool> shown_ranks(const std::optional<cli::Setting>& filter, int workers) {
  std::vector<bool> shown(workers, !filter);
  for (const std::string& entry : cli::split(filter ? filter->value : "", ',')) {
    const auto rank = cli::parse_integer(entry, INT_MIN, INT_MAX);
    if (!rank) filter->reject("expected local ranks with commas between, such as 0,3");
    if (*rank >= 0 && *rank < workers) shown[*rank] = true;
  }
  return shown;
}

std::vector<std::string> line_filters(std::string_view text) {
  std::vector<std::string> filters(1);
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text.substr(i).starts_with(",,")) {
      filters.back() += text[i++];
    } else if (text[i] == ',') {
      filters.emplace_back();
    } else {
      filters.back() += text[i];
    }
  }
  std::erase(filters, "");
  return filters;
}

void plan_routes(const cli::Settings& settings, int workers, job::OutputSpec& spec) {
  const auto redirected = streams_by_rank(settings.find("redirects"), workers);
  const auto teed = streams_by_rank(settings.find("tee"), workers);
  const auto shown = shown_ranks(settings.find("local-ranks-filter"), workers);
  const auto route = [&](int rank, job::Stream stream) {
    if (!spec.keeps_files) return job::Redirection{};
    const bool tee = (teed[rank] & static_cast<int>(stream)) != 0;
    const bool file = tee || (redirected[rank] & static_cast<int>(stream)) != 0;
    return job::Redirection{.to_file = file, .to_console = shown[rank] && (tee || !file), .teed = tee && shown[rank]};
  };
  for (int rank = 0; rank < workers; ++rank) {
    spec.out_routes.push_back(route(rank, job::Stream::out));
    spec.err_routes.push_back(route(rank, job::Stream::err));
  }
}

void plan_prefixes(const PlanInput& input, job::OutputSpec& spec) {
  spec.stamps_time = input.settings.is_on("prefix-output-with-timestamp");
  if (input.persona == Persona::horovodrun || spec.stamps_time) {
    spec.plain_out_template = "[${rank}]<stdout>:";
    spec.plain_err_template = "[${rank}]<stderr>:";
  }
  const bool tagged = input.settings.is_on("tag-output");
  if (tagged) spec.plain_out_template = spec.plain_err_template = "[${rank}] ";
  const auto chosen = input.find("log-line-prefix-template", "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE");
  spec.prefix_template = chosen ? chosen->value : tagged ? spec.plain_out_template : "[${role_name}${local_rank}]:";
}

std::optional<int> stdin_rank(const std::optional<cli::Setting>& setting) {
  if (!setting) return 0;
  if (setting->value == "none") return std::nullopt;
  if (setting->value == "all") return job::OutputSpec::all_ranks;
  const auto rank = cli::parse_integer(setting->value, 0, INT_MAX);
  if (!rank) setting->reject("expected a rank, all or none");
  return rank;
}

}  // namespace

job::OutputSpec plan_output(const PlanInput& input, int workers) {
  const cli::Settings& settings = input.settings;
  job::OutputSpec spec{.log_dir = settings.text("log-dir")};
  spec.keeps_files = spec.log_dir != "/dev/null";
  if (spec.keeps_files && !spec.log_dir.empty() &&
      input.machine.inspect(spec.log_dir).kind == job::FileFacts::Kind::file) {
    settings.find("log-dir")->reject("that is a file; name a folder, which need not exist");
  }
  spec.rank_folder = settings.text("output-filename");
  plan_routes(settings, workers, spec);
  plan_prefixes(input, spec);
  spec.out_filters = line_filters(settings.text("duplicate-stdout-filters"));
  spec.err_filters = line_filters(settings.text("duplicate-stderr-filters"));
  spec.stdin_rank = stdin_rank(settings.find("stdin"));
  spec.events_file = settings.find("events");

  const bool verbose = settings.is_on("verbose"), quiet = settings.is_on("quiet");
  if (verbose && quiet) throw cli::UsageError("--verbose and --quiet contradict each other; leave one of them out");
  if (verbose) spec.verbosity = job::OutputSpec::Verbosity::verbose;
  if (quiet) spec.verbosity = job::OutputSpec::Verbosity::quiet;
  return spec;
}

}  // namespace idistrun::plan
