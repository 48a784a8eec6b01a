#include "launcher/plan/plan.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <climits>
#include <csignal>
#include <system_error>

#include "launcher/cli/options.hpp"
#include "launcher/config/config_file.hpp"
#include "launcher/config/env_file.hpp"
#include "launcher/config/text_file.hpp"
#include "runtime/base/signal_names.hpp"

namespace idistrun::plan {
namespace {

using namespace std::chrono_literals;

// Besides these, a signal cannot be caught, means a fault, or has a job of its own in the launcher.
const std::set<int> handleable{SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGURG, SIGPWR};

Persona persona_of(std::string_view launcher) {
  const auto name = launcher.substr(launcher.rfind('/') + 1);
  return name == "torchrun" ? Persona::torchrun : name == "horovodrun" ? Persona::horovodrun : Persona::idistrun;
}

int count_by_word(const cli::Setting& setting, const job::Machine& machine) {
  const std::string& word = setting.value;
  std::size_t count = 0;
  if (word == "gpu" || word == "auto") count = machine.gpus(machine.environment).size();
  if (word == "xpu" || (word == "auto" && count == 0)) count = machine.xpus(machine.environment).size();
  if (word == "tpu" || (word == "auto" && count == 0)) count = machine.tpus(machine.environment).devices.size();
  if (word == "cpu" || (word == "auto" && count == 0)) count = machine.cpus().size();
  if (count > 0) return static_cast<int>(std::min<std::size_t>(count, config::workers_per_node_limit));
  if (word == "gpu" || word == "xpu" || word == "tpu")
    setting.reject("this machine shows no such device; give a number, or auto");
  setting.reject(
      fmt::format("expected a number from 1 to {}, gpu, xpu, tpu, cpu or auto", config::workers_per_node_limit));
}

int count_workers(const PlanInput& input, const job::RendezvousSpec& nodes) {
  std::optional<int> count;
  if (const auto setting = input.settings.find("nproc-per-node")) {
    count = cli::parse_integer(setting->value, 1, config::workers_per_node_limit);
    if (!count) count = count_by_word(*setting, input.machine);
  }
  const auto total = input.settings.find("num-proc");
  if (!total || elastic_option(input.settings)) return count.value_or(1);
  const int all = total->integer(1, config::workers_per_node_limit * nodes.max_nodes);
  const int each = count.value_or(all / nodes.max_nodes);
  if (nodes.min_nodes != nodes.max_nodes || each * nodes.max_nodes != all) {
    total->reject("that is not --nnodes times the workers on each node; give --nproc-per-node alone");
  }
  return each;
}

void plan_stopping(const PlanInput& input, job::JobSpec& spec) {
  const cli::Settings& settings = input.settings;
  // Under horovodrun, an elastic job outlives a failed worker.
  if (elastic_option(settings)) spec.max_restarts = spec.rendezvous.max_regroupings.value_or(3);
  if (const auto setting = settings.find("max-restarts")) spec.max_restarts = setting->integer(0, INT_MAX);
  const auto grace = input.find("shutdown-timeout", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT");
  spec.grace = grace ? grace->duration() : input.persona == Persona::horovodrun ? 5s : 30s;
  if (const auto limit = settings.find("time-limit")) {
    spec.time_limit = limit->duration();
    if (spec.time_limit == 0s) limit->reject("expected a time above zero; leave it out for no limit");
  }
  if (const auto keep = settings.find("keep-descendants")) spec.keep_descendants = keep->boolean();

  spec.stop_signals = {SIGTERM, SIGINT, SIGHUP, SIGQUIT};
  spec.stop_signals_text = settings.text("signals-to-handle", "SIGTERM,SIGINT,SIGHUP,SIGQUIT");
  for (const std::string& name : cli::split(spec.stop_signals_text, ',')) {
    if (const auto number = idist::signal_number(name); number && handleable.contains(*number)) {
      spec.stop_signals.insert(*number);
    } else {
      spec.notices.push_back(
          fmt::format("--signals-to-handle: ignoring '{}', which is no signal that can end a job", name));
    }
  }
}

job::HangSpec plan_hangs(const cli::Settings& settings) {
  job::HangSpec spec{
      .warn = 120s, .hooks_python = !settings.is_on("no-inspect"), .post_mortem = settings.is_on("post-mortem")};
  if (spec.post_mortem && !spec.hooks_python)
    throw cli::UsageError("--post-mortem needs the hook that --no-inspect leaves out; leave one of them out");
  if (const auto warn = settings.find("hang-warn")) spec.warn = warn->duration();
  if (spec.warn == 0s) spec.warn.reset();
  if (const auto timeout = settings.find("hang-timeout")) {
    spec.timeout = timeout->duration();
    if (spec.timeout == 0s) timeout->reject("expected a time above zero; leave it out, and a hang ends nothing");
  }
  return spec;
}

std::vector<job::CpuSet> plan_binding(const PlanInput& input, int workers) {
  static const std::map<std::string, job::Binding> bindings{
      {"core", job::Binding::core},           {"numa", job::Binding::numa_node},
      {"node", job::Binding::numa_node},      {"socket", job::Binding::socket},
      {"exclusive", job::Binding::exclusive}, {"core-complex", job::Binding::core_complex}};
  std::string name = input.settings.choice("bind");
  if (const auto near_gpu = input.settings.find("numa-binding")) {
    if (name != "none") near_gpu->reject("this and --bind both choose CPUs; give one of them");
    name = input.settings.choice("numa-binding");
  }
  if (name == "none") return {};
  return job::bind_workers(bindings.at(name), workers, input.machine.cpus(),
                           name == "core" ? std::vector<job::Device>() : input.machine.gpus(input.machine.environment));
}

void note_what_has_no_effect(const cli::Settings& settings, std::vector<std::string>& notices) {
  const auto note = [&](const char* why, std::initializer_list<const char*> names) {
    for (const char* name : names) {
      if (const auto setting = settings.find(name)) notices.push_back(setting->origin + " has no effect" + why);
    }
  };
  note(", since this launcher runs no Python of its own", {"start-method", "logs-specs", "event-log-handler"});
  if (!settings.find("tee")) {
    note(" without --tee", {"log-line-prefix-template", "duplicate-stdout-filters", "duplicate-stderr-filters"});
  }
  for (const cli::Option& option : cli::all_options()) {
    const auto given = settings.all(option.name);
    const bool is_from_file = !given.empty() && !given.back().origin.starts_with('-');
    if (is_from_file && given.back().value.empty() && option.value != "LIST") {
      notices.push_back(given.back().origin + " has no effect, since its value is empty");
    }
  }
  note(": no mpirun is used", {"mpi-args", "binding-args"});
  note(" without hosts", {"ssh-port", "ssh-identity-file", "slots-per-host", "blacklist-cooldown-range"});
}

// Without what is true of this node alone. Empty if nothing is left.
std::string for_another_node(const std::string& option) {
  if (option.starts_with("--node-rank=")) return "--node-rank=ITS_RANK";
  if (option.starts_with("--local-addr=")) return "--local-addr=ITS_ADDRESS";
  const std::string conf = "--rdzv-conf=";
  if (!option.starts_with(conf)) return option;
  auto entries = cli::split(option.substr(conf.size()), ',');
  std::erase_if(entries, [](const std::string& entry) { return cli::trimmed(entry).starts_with("is_host"); });
  return entries.empty() ? "" : fmt::format("{}{}", conf, fmt::join(entries, ","));
}

std::string line_for_other_nodes(const PlanInput& input, const job::RendezvousSpec& nodes) {
  std::vector<std::string> words{input.line.launcher};
  for (const std::string& option : printable_options(input.line)) {
    if (std::string theirs = for_another_node(option); !theirs.empty()) words.push_back(std::move(theirs));
  }
  const cli::Settings& typed = input.line.settings;
  if (!typed.find("nnodes") && nodes.min_nodes == nodes.max_nodes) {
    words.push_back(fmt::format("--nnodes={}", nodes.max_nodes));
  }
  if (!typed.find("rdzv-endpoint") && !nodes.registry) {
    if (!typed.find("master-addr")) words.push_back("--master-addr=" + nodes.host);
    if (!typed.find("master-port")) words.push_back(fmt::format("--master-port={}", nodes.port));
  }
  words.push_back(*input.line.program);
  // They may hold tokens, and this line goes into logs.
  if (!input.line.arguments.empty()) words.emplace_back("ARGUMENTS");
  return cli::shell_line(words);
}

// A shell runs horovodrun's command, which may therefore start with NAME=VALUE.
void take_assignments(cli::CommandLine& line, const job::Machine& machine) {
  while (line.program && !line.arguments.empty()) {
    const auto equals = line.program->find('=');
    if (equals == std::string::npos || !config::is_variable_name(line.program->substr(0, equals))) return;
    if (machine.inspect(*line.program).kind != job::FileFacts::Kind::missing) return;
    line.settings.add("env", {*line.program, "the command's"});
    line.program = line.arguments.front();
    line.arguments.erase(line.arguments.begin());
  }
}

// Of two options that exclude each other, a file's gives way to the command line's.
void fill_from_file(cli::Settings& settings, cli::Settings file) {
  for (const auto& [one, other] : {std::pair("hosts", "hostfile"), std::pair("gloo", "mpi")}) {
    if (settings.find(one)) file.remove(other);
    if (settings.find(other)) file.remove(one);
  }
  settings.fill_from(file);
}

job::JobSpec plan_node(const PlanInput& given) {
  // The program is looked for on the workers' own PATH.
  job::Machine machine = given.machine;
  for (auto& [name, value] : config::horovod_tuning(given.settings)) machine.environment[name] = std::move(value);
  for (auto& [name, value] : added_variables(given)) machine.environment[name] = std::move(value);
  const PlanInput input{given.line, machine, given.settings, given.persona, given.request};

  job::JobSpec spec{
      .hostname = machine.hostname, .role = input.settings.text("role", "default"), .environment = machine.environment};
  if (spec.role.size() > job::name_limit) {
    input.settings.find("role")->reject(fmt::format("the limit is {} bytes", job::name_limit));
  }
  spec.environment.erase("IDIST_SECRET");
  spec.rendezvous = plan_rendezvous(input, spec.notices);
  spec.workers = count_workers(input, spec.rendezvous);
  spec.output = plan_output(input, spec.workers);
  if (spec.rendezvous.max_nodes == 1 && spec.output.stdin_rank >= spec.workers) {
    input.settings.find("stdin")->reject(fmt::format("the job's last rank is {}", spec.workers - 1));
  }
  plan_stopping(input, spec);
  spec.hangs = plan_hangs(input.settings);
  spec.state_folder = input.settings.text("state-dir");
  spec.cpu_sets = plan_binding(input, spec.workers);
  plan_torchrun(input, spec);
  plan_tpu(input, spec);
  plan_policy(input.settings, spec);
  plan_health_port(input, spec);
  spec.dry_run = input.settings.is_on("dry-run");
  note_what_has_no_effect(input.settings, spec.notices);
  spec.program = plan_program(input);
  plan_services(input, spec);
  plan_preload(input, spec);
  note_idle_nodes(input, spec);
  spec.line_for_other_nodes = line_for_other_nodes(input, spec.rendezvous);
  return spec;
}

}  // namespace

std::string PlanInput::read(const cli::Setting& path, std::size_t limit) const {
  std::string content;
  try {
    content = machine.read(path.value, limit + 1);
  } catch (const std::system_error& error) {
    path.reject("cannot read it: " + error.code().message());
  }
  if (content.size() > limit) path.reject(fmt::format("the file is above the limit of {} KiB", limit >> 10));
  return content;
}

std::optional<cli::Setting> PlanInput::find(std::string_view option, const std::string& variable_name) const {
  const auto given = settings.find(option);
  return given ? given : variable(variable_name);
}

std::vector<std::string> printable_options(const cli::CommandLine& line) {
  std::vector<std::string> options = line.options;
  for (std::string& option : options) {
    if (option.starts_with("--env=")) option = option.substr(0, option.find('=', option.find('=') + 1));
  }
  return options;
}

cli::Environment added_variables(const PlanInput& input) {
  const cli::Environment& inherited = input.machine.environment;
  cli::Environment added;
  for (const cli::Setting& file : input.settings.all("env-file")) {
    const std::string content = input.read(file, config::text_file_limit);
    for (auto& [name, value] : config::parse_env_file(content, file.value, inherited)) added[name] = std::move(value);
  }
  for (const cli::Setting& entry : input.settings.all("env")) {
    const auto equals = entry.value.find('=');
    const cli::Setting name{entry.value.substr(0, equals), entry.origin};
    if (!config::is_variable_name(name.value))
      name.reject("expected NAME or NAME=VALUE, with a name of letters, digits and _");
    if (equals != std::string::npos) {
      added[name.value] = entry.value.substr(equals + 1);
    } else if (inherited.contains(name.value)) {
      added[name.value] = inherited.at(name.value);
    }
  }
  return added;
}

std::variant<job::JobSpec, job::RemoteSpec> plan_launch(cli::CommandLine line, job::Machine machine) {
  forget_submitting_worker(machine.environment);
  take_assignments(line, machine);
  PlanInput input{line, machine, line.settings, persona_of(line.launcher)};
  cli::Settings& settings = input.settings;
  settings.fill_from(cli::Settings::from_variables(machine.environment));
  if (const auto config = settings.find("config")) {
    fill_from_file(settings, config::parse_config(input.read(*config, config::config_size_limit), config->value));
  }
  if (const auto config = settings.find("config-file")) {
    fill_from_file(settings,
                   config::parse_horovod_config(input.read(*config, config::config_size_limit), config->value));
  }
  drop_what_torchrun_ignores(settings);

  check_stated_size(settings);
  auto remote = plan_remote(input);
  if (!remote) return plan_node(input);
  if (remote->node_count > 1 || remote->nodes.empty() || !remote->nodes[0].is_local) return std::move(*remote);
  const job::LaunchRequest request = request_for(*remote, remote->nodes[0].host, {});
  return plan_node({request.line, machine, request.line.settings, input.persona});
}

job::JobSpec plan_job(const job::LaunchRequest& request, job::Machine machine) {
  for (const auto& [name, value] : request.environment) machine.environment[name] = value;
  job::JobSpec spec =
      plan_node({request.line, machine, request.line.settings, persona_of(request.line.launcher), &request});
  spec.output.may_prompt = request.is_interactive;
  return spec;
}

}  // namespace idistrun::plan
