// Which rendezvous the workers are served besides PyTorch's: Horovod's, or MPI's.
#include <fmt/format.h>

#include <algorithm>
#include <system_error>

#include "launcher/job/mpi_variables.hpp"
#include "launcher/plan/plan.hpp"
#include "runtime/base/exit_codes.hpp"

namespace idistrun::plan {
namespace {

constexpr std::size_t script_bytes_searched = std::size_t{1} << 20;

enum class Mpi { none, mpich, open_mpi };

// Only for a program that calls MPI_Init itself. Many merely link an MPI, through LibTorch.
Mpi mpi_of(const std::string& executable, const job::Machine& machine) {
  const std::vector<std::string> names = machine.imports(executable);
  const auto has = [&](std::string_view start) {
    return std::ranges::any_of(names, [&](const std::string& name) { return name.starts_with(start); });
  };
  const auto calls = [&](const char* name) { return std::ranges::count(names, name) > 0; };
  if (!calls("MPI_Init") && !calls("MPI_Init_thread") && !has("mpi_init_")) return Mpi::none;
  if (has("ompi_") || has("libmpi.so.40") || has("libmpi_mpifh")) return Mpi::open_mpi;
  return has("libmpich") || has("libmpi.so.12") || has("libmpifort") ? Mpi::mpich : Mpi::none;
}

// The Python script that the workers run, also if it is an argument of `python`.
std::optional<std::string> script_of(const job::ProgramSpec& program) {
  std::vector<std::string> words = program.command;
  words.insert(words.end(), program.arguments.begin(), program.arguments.end());
  const auto script = std::ranges::find_if(words, [](const std::string& word) { return word.ends_with(".py"); });
  return script == words.end() ? std::nullopt : std::optional(*script);
}

job::CheckSpec plan_check(job::ProgramSpec& program, const job::Machine& machine) {
  const auto script = program.name.ends_with(".py") ? script_of(program) : std::nullopt;
  if (script && !program.start_error && machine.inspect(*script).kind == job::FileFacts::Kind::missing) {
    program.start_error = {idist::exit_codes::not_found, fmt::format("cannot run '{}': no such file", *script)};
  }
  return {static_cast<int>(machine.gpus(machine.environment).size()), script.value_or(program.executable)};
}

bool script_imports_horovod(const job::ProgramSpec& program, const job::Machine& machine) {
  const auto script = script_of(program);
  if (!script || machine.inspect(*script).head.empty()) return false;
  try {
    return std::ranges::any_of(
        cli::split(machine.read(*script, script_bytes_searched), '\n'),
        [](const std::string& line) { return line.starts_with("import horovod") || line.starts_with("from horovod"); });
  } catch (const std::system_error&) {
    return false;
  }
}

void plan_open_mpi(const job::Machine& machine, job::JobSpec& spec) {
  const bool has_shm = machine.inspect("/dev/shm").kind == job::FileFacts::Kind::folder;
  spec.open_mpi.folder = fmt::format("{}/idistrun-mpi-{}", has_shm ? "/dev/shm" : "/tmp", machine.fresh_id);
  spec.open_mpi.is_oversubscribed = spec.workers > machine.cpu_count;
  job::leave_pmix_job(spec.environment);
}

}  // namespace

void plan_services(const PlanInput& input, job::JobSpec& spec) {
  const cli::Settings& settings = input.settings;
  if (settings.is_on("jsrun")) throw cli::UsageError("--jsrun is not supported; use -H or --hostfile, which need ssh");
  if (settings.is_on("gloo") && settings.is_on("mpi")) {
    throw cli::UsageError("--gloo and --mpi contradict each other; leave one of them out");
  }
  spec.serves_pmi = settings.is_on("pmi") || settings.is_on("mpi");
  spec.serves_horovod =
      settings.is_on("horovod") || settings.is_on("gloo") || (input.persona == Persona::horovodrun && !spec.serves_pmi);
  if (settings.is_on("check")) spec.check = plan_check(spec.program, input.machine);
  if ((spec.serves_pmi || spec.serves_horovod || spec.check) && !spec.rendezvous.launcher_serves_store) {
    if (const auto store = settings.find("store")) {
      store->reject("--pmi, --horovod and --check need the launcher's store; leave it out");
    }
    spec.rendezvous.launcher_serves_store = true;
  }
  // It names a descriptor of whatever started us, which no worker inherits. MPICH would prefer it to our port.
  spec.environment.erase("PMI_FD");
  const bool is_alone = spec.workers == 1 && spec.rendezvous.max_nodes == 1;
  spec.offers_horovod = !is_alone && !spec.serves_pmi && script_imports_horovod(spec.program, input.machine);
  if (settings.find("pmi") && !spec.serves_pmi) return;

  const Mpi mpi = spec.program.start_error ? Mpi::none : mpi_of(spec.program.executable, input.machine);
  if (!is_alone && mpi == Mpi::mpich && spec.rendezvous.launcher_serves_store) spec.serves_pmi = true;
  spec.offers_pmi = !is_alone && !spec.serves_pmi;
  spec.open_mpi.is_linked = mpi == Mpi::open_mpi;
  if (spec.serves_pmi || spec.offers_pmi || spec.open_mpi.is_linked) plan_open_mpi(input.machine, spec);
}

}  // namespace idistrun::plan
