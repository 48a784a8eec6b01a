#include "launcher/preload/server_input.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "launcher/job/worker.hpp"
#include "launcher/python_sources.inc"

namespace idistrun::preload {
namespace {

// Space in /proc/PID/environ, where a worker puts its own variables. The name is also in forked_worker.py.
constexpr const char* room_variable = "IDIST_PADDING";
constexpr std::size_t room_bytes = 4096;

// A count on a line of its own, and then for each field its size on a line and its bytes.
template <class Field = std::string>
std::string encode_fields(const std::vector<Field>& fields) {
  std::string text = fmt::format("{}\n", fields.size());
  for (const Field& field : fields) text += fmt::format("{}\n{}", fmt::to_string(field).size(), field);
  return text;
}

}  // namespace

hook::PythonHook server_archive(const job::JobSpec& spec, const std::vector<std::string>& left_out) {
  // The program comes last, since the code of -c may have several lines.
  const std::string settings =
      fmt::format("{}\n{}\n{}\n{}\n{}", fmt::join(spec.preload->modules, ","), fmt::join(left_out, ","),
                  fmt::join(job::shared_variables(spec).varying, ","),
                  job::arguments_vary(spec) ? "arguments vary" : "", spec.preload->words.back());
  return hook::PythonHook(spec, {{"fork_hazards.py", python_fork_hazards},
                                 {"fork_heap.py", python_fork_heap},
                                 {"fork_imports.py", python_fork_imports},
                                 {"fork_native.py", python_fork_native},
                                 {"fork_plan.py", python_fork_plan},
                                 {"fork_script.py", python_fork_script},
                                 {"fork_seeds.py", python_fork_seeds},
                                 {"fork_server.py", python_fork_server},
                                 {"fork_variables.py", python_fork_variables},
                                 {"fork_watch.py", python_fork_watch},
                                 {"forked_worker.py", python_forked_worker},
                                 {"preload", settings}});
}

process::Command server_command(const job::JobSpec& spec, const hook::PythonHook& archive) {
  const job::PreloadSpec& preload = *spec.preload;
  const job::SharedVariables shared = job::shared_variables(spec);
  cli::Environment variables = shared.common;
  variables.insert(spec.environment.begin(), spec.environment.end());
  // Native code is not watched, and must not take the server for some rank. Nor may it see more GPUs than the job has.
  std::erase_if(variables, [&shared](const auto& each) {
    return shared.varying.contains(each.first) && each.first != "CUDA_VISIBLE_DEVICES";
  });
  archive.add_to(variables);
  variables[room_variable] = std::string(room_bytes, '_');

  process::Command command{.executable = preload.interpreter,
                           .arguments = {preload.interpreter, "-S", "-c", python_fork_entry, archive.path()}};
  command.arguments.insert(command.arguments.end(), preload.words.begin(), preload.words.end());
  // Where they differ, `ps` had better show $local_rank than the first worker's for all.
  const std::vector<std::string> first = job::worker_command(spec, 0);
  const std::vector<std::string>& typed = spec.program.arguments;
  const auto count = std::ssize(first) - static_cast<std::ptrdiff_t>(preload.first_argument);
  if (job::arguments_vary(spec)) {
    command.arguments.insert(command.arguments.end(), typed.end() - std::min(count, std::ssize(typed)), typed.end());
  } else {
    command.arguments.insert(command.arguments.end(), first.end() - count, first.end());
  }
  for (const auto& [name, value] : variables) command.environment.push_back(fmt::format("{}={}", name, value));
  // Libraries size their thread pools by the CPUs that they find when they are loaded.
  if (!spec.cpu_sets.empty()) command.cpus = spec.cpu_sets.front();
  return command;
}

process::Descriptor write_request(const process::Command& command, const std::string& out, const std::string& err) {
  const std::string text = encode_fields(command.arguments) + encode_fields(command.environment) +
                           encode_fields(command.cpus) + encode_fields({out, err});
  process::Descriptor request(memfd_create("idistrun-request", MFD_CLOEXEC), "memfd_create");
  if (pwrite(request.get(), text.data(), text.size(), 0) != std::ssize(text)) {
    throw std::system_error(ENOMEM, std::generic_category(), "write");
  }
  return request;
}

}  // namespace idistrun::preload
