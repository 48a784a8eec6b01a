// Finds PROGRAM, decides whether Python runs it, and explains why it cannot start.
#include <fmt/format.h>

#include <algorithm>

#include "launcher/plan/plan.hpp"
#include "runtime/base/exit_codes.hpp"

namespace idistrun::plan {
namespace {

using Kind = job::FileFacts::Kind;
namespace codes = idist::exit_codes;

bool is_path(const std::string& name) { return name.find('/') != std::string::npos; }

bool is_runnable(const job::FileFacts& facts) { return facts.kind == Kind::file && facts.executable; }

bool looks_like_python(const std::string& name, const job::Machine& machine) {
  if (name.ends_with(".py") || name.ends_with(".pyc") || name.ends_with(".pyz")) return true;
  const job::FileFacts facts = machine.inspect(name);
  if (facts.kind == Kind::folder) return machine.inspect(name + "/__main__.py").kind == Kind::file;
  if (facts.kind == Kind::missing || facts.head.find('\0') != std::string::npos) return false;
  const bool names_interpreter = facts.head.starts_with("#!");
  const bool names_python = names_interpreter && facts.head.find("python") < facts.head.find('\n');
  if (!facts.executable) return names_python || !names_interpreter;
  // `torchrun train` runs ./train, which no search of PATH would find.
  return names_python && !locate(name, machine);
}

job::StartError cannot_run(int code, const std::string& name, std::string_view reason) {
  // What follows may be arguments, which go into no log.
  if (const auto space = name.find(' '); space != std::string::npos && code == codes::not_found) {
    return {code, fmt::format("cannot run '{} ...': {}; if that is a command with arguments, leave out its quotes",
                              name.substr(0, space), reason)};
  }
  return {code, fmt::format("cannot run '{}': {}", name, reason)};
}

job::StartError no_such_file(const std::string& name) {
  return cannot_run(codes::not_found, name,
                    name.starts_with('/') ? "no such file" : "no such file in the working directory");
}

void find_executable(const std::string& name, const job::Machine& machine, job::ProgramSpec& spec) {
  const auto path = locate(name, machine);
  spec.executable = path.value_or(name);
  const job::FileFacts facts = machine.inspect(spec.executable);
  if (!path && is_path(name)) {
    spec.start_error = no_such_file(name);
  } else if (!path) {
    std::string hint;
    if (machine.inspect(name + ".py").kind == Kind::file) hint = fmt::format("; did you mean {}.py?", name);
    if (facts.kind == Kind::file) hint = fmt::format("; for the file here, write ./{}", name);
    spec.start_error = cannot_run(codes::not_found, name, "not found on PATH" + hint);
  } else if (facts.kind == Kind::folder) {
    spec.start_error = cannot_run(codes::cannot_run, name, "it is a folder");
  } else if (!facts.executable) {
    spec.start_error =
        cannot_run(codes::cannot_run, name, "it is not executable; try: " + cli::shell_line({"chmod", "+x", *path}));
  }
}

std::string file_name(const std::string& path) { return path.substr(path.rfind('/') + 1).substr(0, job::name_limit); }

// `python a.py` and `python b.py` are different programs.
std::string name_of(const std::string& program, const std::vector<std::string>& arguments) {
  const auto script =
      std::ranges::find_if(arguments, [](const std::string& word) { return word != "-u" && word != "-m"; });
  // The name goes into logs, where no argument of a program such as python_trainer may go.
  const std::string name = file_name(program);
  const bool is_python = name.starts_with("python") && name.find_first_not_of("0123456789.dmt", 6) == std::string::npos;
  const bool runs_script = is_python && script != arguments.end() && !script->starts_with('-');
  return file_name(runs_script ? *script : program);
}

// The Python of the environment into which pip installed the launcher. Merely lying beside one must not override an
// activated environment. Nor must pipx or uv tool, which make one that has no torch.
std::optional<std::string> own_python(const job::Machine& machine) {
  const std::string bin = machine.launcher.substr(0, machine.launcher.rfind('/'));
  if (!bin.ends_with("/bin")) return std::nullopt;
  const std::string prefix = bin.substr(0, bin.rfind('/') + 1);
  std::string python = bin + "/python3";
  const auto has = [&](const char* name) { return machine.inspect(prefix + name).kind != Kind::missing; };
  if (!has("share/idistrun/from-wheel")) return std::nullopt;
  if (has("pipx_metadata.json") || has("uv-receipt.toml") || !is_runnable(machine.inspect(python))) return std::nullopt;
  return python;
}

std::string find_python(const job::Machine& machine, job::ProgramSpec& spec) {
  const auto chosen = cli::variable_setting(machine.environment, "PYTHON_EXEC");
  const std::string name =
      chosen ? chosen->value : own_python(machine).value_or(locate("python3", machine) ? "python3" : "python");
  find_executable(name, machine, spec);
  if (spec.start_error) {
    spec.start_error->text +=
        chosen ? " (it comes from PYTHON_EXEC)" : ", nor is python3; set PYTHON_EXEC to your interpreter";
  }
  // The full path, since Python finds its environment from its first argument.
  return spec.executable;
}

}  // namespace

std::optional<std::string> locate(const std::string& name, const job::Machine& machine) {
  if (is_path(name)) return machine.inspect(name).kind == Kind::missing ? std::nullopt : std::optional(name);
  const auto path = cli::variable_setting(machine.environment, "PATH");
  std::optional<std::string> found;
  for (const std::string& folder : cli::split(path ? path->value : "/usr/local/bin:/usr/bin:/bin", ':')) {
    std::string candidate = (folder.empty() ? "." : folder) + "/" + name;
    const job::FileFacts facts = machine.inspect(candidate);
    if (is_runnable(facts)) return candidate;
    if (facts.kind == Kind::file && !found) found = candidate;
  }
  return found;
}

job::ProgramSpec plan_program(const PlanInput& input) {
  const cli::Settings& settings = input.settings;
  if (input.line.program == "") {
    throw cli::UsageError("the program's name is empty; an unset variable in quotes can cause that");
  }
  if (!input.line.program) {
    throw cli::UsageError(
        "no program was given; the usage is: idistrun [options] PROGRAM [arguments], and --help has more");
  }
  const std::string& program = *input.line.program;
  const bool run_path = settings.is_on("run-path"), module = settings.is_on("module") && !run_path;
  const bool no_python = settings.is_on("no-python") && !run_path;
  if (module && no_python) {
    throw cli::UsageError("-m runs a Python module, and --no-python forbids Python; leave one of them out");
  }

  job::ProgramSpec spec{.name = name_of(program, input.line.arguments), .arguments = input.line.arguments};
  spec.pass_local_rank = settings.is_on("legacy-local-rank") && !settings.is_on("use-env");
  const bool python = !no_python && (module || run_path || input.persona == Persona::torchrun ||
                                     (input.persona == Persona::idistrun && looks_like_python(program, input.machine)));
  // A whole command in quotes must not bring its arguments into the logs.
  if (program.find(' ') != std::string::npos && !locate(program, input.machine) &&
      input.machine.inspect(program).kind == Kind::missing) {
    spec.name = file_name(program.substr(0, program.find(' ')));
  }
  if (!python) {
    find_executable(program, input.machine, spec);
    spec.command = {program};
    return spec;
  }
  spec.command = {find_python(input.machine, spec), "-u"};
  if (module) spec.command.emplace_back("-m");
  spec.command.push_back(program);
  if (!module && input.machine.inspect(program).kind == Kind::missing) spec.start_error = no_such_file(program);
  return spec;
}

}  // namespace idistrun::plan
