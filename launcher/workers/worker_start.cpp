#include "launcher/workers/worker_start.hpp"

#include <fmt/format.h>
#include <sys/socket.h>
#include <unistd.h>

#include <boost/asio/post.hpp>
#include <chrono>
#include <filesystem>
#include <utility>

#include "launcher/config/hosts.hpp"
#include "launcher/job/mpi_variables.hpp"
#include "runtime/base/exit_codes.hpp"

namespace idistrun::workers {
namespace {

namespace codes = idist::exit_codes;
using job::Stream;
using process::explain_shortage;

// Each worker of a batch holds twice its descriptors until it has started.
constexpr std::size_t batch_size = 16;
constexpr std::chrono::milliseconds longest_blocking{20};

job::StartError explain_exec(const job::ProgramSpec& program, const std::error_code& error) {
  const auto cannot_run = [&](int code, const std::string& reason) {
    return job::StartError{code, fmt::format("cannot run '{}': {}", program.executable, reason)};
  };
  if (error.value() == ENOEXEC) {
    return cannot_run(codes::cannot_run,
                      "it is no program for this machine; a script needs a first line such as #!/bin/sh");
  }
  if (error.value() != ENOENT) return cannot_run(codes::cannot_run, explain_shortage(error));
  const std::string head = process::peek_file(program.executable, 256);
  if (head.empty()) return cannot_run(codes::not_found, "no such file");
  if (!head.starts_with("#!")) {
    return cannot_run(codes::cannot_run, "the loader that it was linked for is missing on this machine");
  }
  const std::string line = head.substr(0, head.find('\n'));
  return cannot_run(codes::cannot_run, line.ends_with('\r')
                                           ? "its first line ends as on Windows; save it with Unix line ends"
                                           : "the interpreter in its first line is missing: " + line);
}

std::filesystem::path rank_folder(const job::JobSpec& spec, const job::RankAssignment& assignment, int rank) {
  const auto width = std::to_string(assignment.world_size - 1).size();
  return std::filesystem::path(spec.output.rank_folder) / fmt::format("rank.{:0{}}", rank, width);
}

}  // namespace

// Gives a worker all that it needs but its process.
class Starter {
 public:
  Starter(const WorkerContext& context, const job::RankAssignment& assignment,
          std::optional<LogFolder::Attempt> attempt)
      : context_(context), spec_(context.spec), assignment_(assignment), attempt_(std::move(attempt)) {}

  std::pair<StartedWorker, process::Batch::SpawnRequest> prepare(int local_rank, MpiServices* mpi) {
    StartedWorker worker{.rank = assignment_.first_rank + local_rank};
    if (attempt_) worker.error_file = file_of(local_rank, LogFolder::error_file);
    output::Relay::Plan out_plan = plan(local_rank, Stream::out), err_plan = plan(local_rank, Stream::err);
    if (err_plan.file) worker.log = err_plan.file->name();
    // Two would lose the order in which the worker writes, and a bar on one is cleared to make room for the other.
    const bool has_one_terminal = is_on_terminal(out_plan) && is_on_terminal(err_plan) &&
                                  out_plan.console == err_plan.console && out_plan.prefix == err_plan.prefix;
    process::Pipe out = has_one_terminal ? process::open_pipe() : open_pipe(out_plan), err = open_pipe(err_plan);
    process::Descriptor in = reads_stdin(local_rank) ? context_.input.open() : process::open_null();

    process::Command command{.executable = spec_.program.executable,
                             .arguments = job::worker_command(spec_, local_rank),
                             .environment = environment(local_rank, worker.error_file, columns_for(out_plan, !in)),
                             .input = in ? in.get() : STDIN_FILENO,
                             .output = (has_one_terminal ? err : out).write_end.get(),
                             .error = err.write_end.get(),
                             .open_files = context_.open_files};
    if (!spec_.cpu_sets.empty()) command.cpus = spec_.cpu_sets[local_rank];
    process::Pipe pmi_socket = spec_.serves_pmi ? process::open_socket_pair(SOCK_STREAM) : process::Pipe();
    command.fourth = pmi_socket.write_end.get();
    if (spec_.serves_pmi) mpi->add(worker.rank, pmi_socket.read_end.release());
    // Before the process, so that no failure can leave one running that nobody knows of.
    worker.out = std::make_shared<output::Relay>(context_.executor, context_.sinks, std::move(out.read_end),
                                                 std::move(out_plan));
    worker.err = std::make_shared<output::Relay>(context_.executor, context_.sinks, std::move(err.read_end),
                                                 std::move(err_plan));
    worker.out->start();
    worker.err->start();
    process::Batch::SpawnRequest request{std::move(command)};
    for (process::Descriptor* end : {&in, &out.write_end, &err.write_end, &pmi_socket.write_end}) {
      request.descriptors.push_back(std::move(*end));
    }
    return {std::move(worker), std::move(request)};
  }

 private:
  bool takes_logs() const { return attempt_ && attempt_->takes_logs; }
  bool reads_stdin(int local_rank) const {
    return spec_.output.stdin_rank == assignment_.first_rank + local_rank ||
           spec_.output.stdin_rank == job::OutputSpec::all_ranks;
  }
  std::string file_of(int local_rank, const char* name) const {
    return attempt_->path / std::to_string(local_rank) / name;
  }

  std::shared_ptr<output::Destination> open_filtered(const char* name, const std::vector<std::string>& filters) const {
    if (filters.empty() || !takes_logs()) return nullptr;
    auto file = std::make_shared<output::Destination>(attempt_->path / name);
    context_.sinks.files().write(file, {});
    return file;
  }

  std::shared_ptr<output::Destination> open_copy(int rank, const char* name) const {
    if (spec_.output.rank_folder.empty()) return nullptr;
    const auto folder = rank_folder(spec_, assignment_, rank);
    using Mode = output::Destination::Mode;
    return std::make_shared<output::Destination>(folder / name,
                                                 assignment_.generation == 0 ? Mode::replace : Mode::append);
  }

  output::Relay::Plan plan(int local_rank, Stream stream) const {
    const bool out = stream == Stream::out;
    const job::Redirection& route = spec_.output.route(local_rank, stream);
    output::Relay::Plan plan{
        .prompts = reads_stdin(local_rank) && spec_.output.may_prompt && process::is_interactive(STDIN_FILENO),
        .prefix = job::line_prefix(spec_, assignment_, local_rank, stream),
        .copy = open_copy(assignment_.first_rank + local_rank, out ? "stdout" : "stderr"),
        .stamps_time = spec_.output.stamps_time};
    if (route.to_console || (route.to_file && !takes_logs())) {
      plan.console = out ? &context_.sinks.out() : &context_.sinks.workers_err();
    }
    if (route.to_file && takes_logs()) {
      plan.file = std::make_shared<output::Destination>(file_of(local_rank, out ? "stdout.log" : "stderr.log"));
    }
    if (route.teed) {
      plan.filtered_file = out ? filtered_out_ : filtered_err_;
      plan.filters = out ? spec_.output.out_filters : spec_.output.err_filters;
    }
    return plan;
  }

  // A stream that is also logged stays a plain pipe, to keep colours out of the file.
  static bool is_on_terminal(const output::Relay::Plan& plan) {
    return plan.console && plan.console->is_terminal() && !plan.file && !plan.copy;
  }

  static process::Pipe open_pipe(const output::Relay::Plan& plan) {
    return is_on_terminal(plan) ? process::open_terminal_pipe() : process::open_pipe();
  }

  // For a worker that would take the whole window's width, from COLUMNS or, as rich does, from stdin. Else 0.
  int columns_for(const output::Relay::Plan& plan, bool has_our_stdin) const {
    const bool is_tagged = plan.console && plan.console->is_terminal() && !plan.prefix.empty();
    return is_tagged && (has_our_stdin || spec_.environment.contains("COLUMNS")) ? plan.window_size().columns : 0;
  }

  std::vector<std::string> environment(int local_rank, const std::string& error_file, int columns) const {
    cli::Environment variables = job::worker_variables(spec_, assignment_, local_rank, error_file);
    variables.insert(spec_.environment.begin(), spec_.environment.end());
    const int stated =
        cli::parse_integer(cli::variables_of(variables)("COLUMNS").value_or(""), 1, INT_MAX).value_or(INT_MAX);
    if (columns > 0) variables["COLUMNS"] = std::to_string(std::min(columns, stated));
    context_.python_hook.add_to(variables);
    std::vector<std::string> entries;
    for (const auto& [name, value] : variables) entries.push_back(fmt::format("{}={}", name, value));
    return entries;
  }

  const WorkerContext& context_;
  const job::JobSpec& spec_;
  const job::RankAssignment& assignment_;
  std::optional<LogFolder::Attempt> attempt_;
  std::shared_ptr<output::Destination> filtered_out_ = open_filtered("filtered_stdout.log", spec_.output.out_filters);
  std::shared_ptr<output::Destination> filtered_err_ = open_filtered("filtered_stderr.log", spec_.output.err_filters);
};

Startup::Startup(const WorkerContext& context, process::Spawner& spawner, job::RankAssignment assignment,
                 Handlers handlers)
    : context_(context), spawner_(spawner), assignment_(std::move(assignment)), handlers_(std::move(handlers)) {}

void Startup::begin(LogFolder& logs) {
  const job::JobSpec& spec = context_.spec;
  if (spec.serves_horovod && config::is_ipv6(assignment_.store_address)) {
    return end({{codes::launcher_failure, "Horovod needs IPv4; give node 0's IPv4 address in --master-addr"}});
  }
  const auto folder = std::make_shared<std::optional<LogFolder::Attempt>>();
  const auto make_folders = [&logs, &spec, assignment = assignment_, folder] {
    *folder = logs.open_attempt(assignment.restarts);
    for (int local_rank = 0; local_rank < spec.workers && !spec.output.rank_folder.empty(); ++local_rank) {
      std::error_code reported_by_the_writer;
      std::filesystem::create_directories(rank_folder(spec, assignment, assignment.first_rank + local_rank),
                                          reported_by_the_writer);
    }
  };
  const auto start = [this, folder] {
    if (job::has_mpi(context_.spec, assignment_)) {
      mpi_ = std::make_shared<MpiServices>(context_.executor, context_.spec, context_.journal, assignment_);
    }
    starter_ = std::make_shared<Starter>(context_, assignment_, *folder);
    start_batch();
  };
  if (spec.program.start_error) return end(spec.program.start_error);
  attempt([&] { offload(make_folders, start); });
}

void Startup::offload(std::function<void()> work, std::function<void()> next) {
  spawner_.post(
      [work = std::move(work), next = std::move(next), executor = context_.executor, weak = weak_from_this()] {
        work();
        boost::asio::post(executor, [next, weak] {
          if (const auto self = weak.lock(); self && !self->has_ended_) self->attempt(next);
        });
      });
}

void Startup::attempt(const std::function<void()>& step) {
  try {
    step();
  } catch (const process::ExecError& error) {
    end(explain_exec(context_.spec.program, error.code()));
  } catch (const std::system_error& error) {
    end({{codes::launcher_failure, explain_shortage(error.code())}});
  }
}

void Startup::start_batch() {
  if (prepared_ == context_.spec.workers) {
    context_.input.start(assignment_);
    return end(std::nullopt);
  }
  std::vector<process::Batch::SpawnRequest> requests;
  const auto batch_end = std::chrono::steady_clock::now() + longest_blocking;
  do {
    auto [worker, request] = starter_->prepare(prepared_++, mpi_.get());
    // Once the fork server has failed it forks no more, so the workers stay in order.
    if (const auto pid = context_.fork_server.fork_worker(request.command)) {
      worker.pid = *pid;
      handlers_.started(worker);
    } else {
      awaited_.push_back(std::move(worker));
      requests.push_back(std::move(request));
    }
  } while (prepared_ < context_.spec.workers && requests.size() < batch_size &&
           std::chrono::steady_clock::now() < batch_end);
  batch_ = std::make_shared<process::Batch>(std::move(requests));
  offload([batch = batch_, &spawner = spawner_] { batch->run(spawner); },
          [this] {
            adopt(false);
            if (const auto failure = batch_->failure()) std::rethrow_exception(failure);
            start_batch();
          });
}

void Startup::adopt(bool is_last) {
  if (!batch_) return;
  for (const pid_t pid : batch_->take(is_last)) {
    awaited_.front().pid = pid;
    handlers_.started(awaited_.front());
    awaited_.pop_front();
  }
}

void Startup::cut_short() {
  adopt(true);
  const bool is_complete = prepared_ == context_.spec.workers && awaited_.empty();
  is_complete ? attempt([this] { start_batch(); }) : end(std::nullopt);
}

void Startup::end(const std::optional<job::StartError>& start_error) {
  const auto alive = shared_from_this();
  has_ended_ = true;
  for (const StartedWorker& worker : awaited_) {
    worker.out->close();
    worker.err->close();
  }
  handlers_.ended(start_error);
}

}  // namespace idistrun::workers
