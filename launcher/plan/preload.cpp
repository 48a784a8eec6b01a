// Whether --preload can fork the workers, and from which Python.
#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <sstream>

#include "launcher/job/worker.hpp"
#include "launcher/plan/plan.hpp"

namespace idistrun::plan {
namespace {

// Why the workers must start as usual.
struct Unforkable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

bool is_module_name(const std::string& name) {
  const auto is_identifier = [](const std::string& part) {
    return !part.empty() && !std::isdigit(static_cast<unsigned char>(part[0])) &&
           std::ranges::all_of(part, [](unsigned char c) { return std::isalnum(c) || c == '_' || c > 127; });
  };
  return !name.empty() && name.find_first_of(" \t\r\n") == std::string::npos && !name.ends_with('.') &&
         std::ranges::all_of(cli::split(name, '.'), is_identifier);
}

std::vector<std::string> listed_modules(const cli::Settings& settings) {
  std::vector<std::string> modules;
  for (const cli::Setting& list : settings.all("preload")) {
    for (std::string& name : cli::split(list.value, ',')) {
      if (name.ends_with(".py") || !is_module_name(name)) {
        list.reject("expected the names of Python modules with commas between them, as in torch,datasets; or auto");
      }
      modules.push_back(std::move(name));
    }
  }
  return modules;
}

bool names_python(const std::string& path) { return path.substr(path.rfind('/') + 1).starts_with("python"); }

// For an executable script, by its first line.
job::PreloadSpec interpreter_of_script(const job::ProgramSpec& program, const job::Machine& machine) {
  const std::string head = machine.inspect(program.executable).head;
  std::istringstream line(head.starts_with("#!") ? head.substr(2, head.find('\n') - 2) : "");
  job::PreloadSpec python{.first_argument = 1};
  std::string option;
  line >> python.interpreter >> std::ws;
  std::getline(line, option);
  option = std::string(cli::trimmed(option));
  if (python.interpreter.ends_with("/env") && !option.empty()) {
    python.interpreter = locate(option, machine).value_or("");
  } else if (!option.empty()) {
    python.words.push_back(option);
  }
  if (!names_python(python.interpreter)) throw Unforkable(fmt::format("'{}' is not a Python program", program.name));
  python.words.push_back(program.executable);
  return python;
}

// How many of Python's arguments lead up to the script's own.
std::size_t count_pythons_words(const std::vector<std::string>& words) {
  for (std::size_t at = 0; at < words.size() && words[at] != "-"; ++at) {
    const std::string& word = words[at];
    if (!word.starts_with('-')) return at + 1;
    const auto valued = word.find_first_of("cmWX");
    if (const auto odd = word.find_first_not_of("bBdOPqRsuv", 1); odd != valued) {
      throw Unforkable(fmt::format("Python's option {} rules out a fork server", word));
    }
    if (valued == std::string::npos) continue;
    if (valued + 1 == word.size()) ++at;
    if (at < words.size() && (word[valued] == 'c' || word[valued] == 'm')) return at + 1;
  }
  throw Unforkable("Python is given no script, -m or -c");
}

job::PreloadSpec find_interpreter(const job::JobSpec& spec, const job::Machine& machine) {
  const job::ProgramSpec& program = spec.program;
  const bool is_ours = program.command.size() > 1;
  if (!is_ours && (!names_python(program.executable) || program.executable.ends_with(".py"))) {
    job::PreloadSpec python = interpreter_of_script(program, machine);
    count_pythons_words(python.words);
    return python;
  }
  std::vector<std::string> words = job::worker_command(spec, 0), last = job::worker_command(spec, spec.workers - 1);
  words.erase(words.begin());
  words.resize(count_pythons_words(words));
  if (!std::equal(words.begin(), words.end(), last.begin() + 1)) {
    throw Unforkable("$local_rank gives each worker another program");
  }
  return {.interpreter = program.executable, .words = words, .first_argument = words.size() + 1};
}

void check_forkable(const job::JobSpec& spec, const std::string& interpreter, const job::Machine& machine) {
  // Those of pyenv and asdf only choose a Python.
  if (machine.inspect(interpreter).head.starts_with("#!") && interpreter.find("/shims/") == std::string::npos) {
    throw Unforkable(interpreter + " is a script, which may treat each worker differently; use Python itself");
  }
  if (std::ranges::adjacent_find(spec.cpu_sets, std::ranges::not_equal_to()) == spec.cpu_sets.end()) return;
  for (const char* name : {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"}) {
    if (const auto setting = cli::variable_setting(spec.environment, name);
        setting && cli::lower_case(setting->value) != "false") {
      throw Unforkable(fmt::format("with {}, OpenMP would pin all bound workers to the same CPUs; unset it", name));
    }
  }
}

}  // namespace

void plan_preload(const PlanInput& input, job::JobSpec& spec) {
  std::vector<std::string> modules = listed_modules(input.settings);
  if (modules.empty() || spec.program.start_error) return;
  try {
    job::PreloadSpec preload = find_interpreter(spec, input.machine);
    check_forkable(spec, preload.interpreter, input.machine);
    preload.modules = std::move(modules);
    spec.preload = std::move(preload);
  } catch (const Unforkable& reason) {
    spec.notices.push_back(job::preload_refusal(reason.what()));
  }
}

}  // namespace idistrun::plan
