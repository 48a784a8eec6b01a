#include "launcher/cli/help.hpp"

#include <fmt/format.h>

#include <array>
#include <boost/algorithm/string/replace.hpp>

#include "launcher/cli/command_line.hpp"
#include "launcher/cli/options.hpp"

namespace idistrun::cli {
namespace {

struct Explained {
  std::string_view term;
  std::string_view meaning;
};

constexpr std::string_view purpose =
    "Starts copies of PROGRAM with torchrun's variables, on one node or several, and supervises them.";

constexpr auto examples = std::to_array<Explained>({
    {"idistrun --nproc-per-node 4 train.py --lr 0.1", "Four Python workers on this machine."},
    {"idistrun --nnodes 2 --nproc-per-node 8 --master-addr n1 ./train",
     "Run this once on each of two nodes, in any order."},
    {"idistrun --nnodes 2 --nproc-per-node 8 ./train", "Under SLURM: after srun, or once in an sbatch script."},
    {"idistrun -H n1:8,n2:8 ./train", "The same from any machine, through ssh."},
    {"idistrun --nproc-per-node gpu --max-restarts 3 --tee 3 --log-dir logs -m pkg.train",
     "One worker for each GPU, restarted after a failure, with logs."},
});

constexpr std::string_view spelling_rules =
    "Options may be written with underscores, or shortened. PET_NNODES sets --nnodes, and likewise\n"
    "for torchrun's other options. TIME is such as 90, 1.5, 30s, 5m or 2h.";

constexpr std::string_view exit_code_rules =
    "that of the worker that caused the failure, or 128 + its signal; 2 bad usage;\n"
    "124 time limit or hang; 125 rendezvous or ssh failed, or a node was lost; 126 and 127 PROGRAM cannot be run.";

constexpr auto variables_read = std::to_array<Explained>({
    {"PYTHON_EXEC",
     "The Python for scripts and -m. Without it: that of the environment that pip put idistrun in, else python3, "
     "else python."},
    {"MASTER_ADDR, MASTER_PORT", "Where the nodes meet, if no option says."},
    {"IDIST_SECRET", "A secret that nodes must prove that they know."},
    {"IDIST_TRUST_NETWORK", "1 has the effect of --trust-network."},
    {"NO_COLOR", "Turns off the colours of the launcher's messages."},
});

// Unescaped, a dash or a quote would be set as a typographic one, which no shell takes.
std::string roff(std::string_view text) {
  std::string escaped(text);
  for (const auto& [from, to] : {std::pair("\\", "\\e"), {"-", "\\-"}, {"'", "\\(aq"}, {"\n", " "}}) {
    boost::replace_all(escaped, from, to);
  }
  return "\\&" + escaped;
}

std::string roff_list(std::span<const Explained> entries) {
  std::string text;
  for (const auto& [term, meaning] : entries) text += fmt::format(".TP\n\\fB{}\\fR\n{}\n", roff(term), roff(meaning));
  return text;
}

std::string roff_options() {
  std::string text;
  std::string_view group;
  for (const Option& option : all_options()) {
    if (option.group != group) text += fmt::format(".SS {}\n", roff(group = option.group));
    text += fmt::format(".TP\n\\fB{}\\fR \\fI{}\\fR\n", roff(option.flags(", ")), roff(option.value));
    if (!option.help.empty()) text += roff(option.help) + ".\n";
    if (!option.long_alias.empty()) text += roff(fmt::format("Also --{}.", option.long_alias)) + "\n";
    if (option.has(Option::from_variable)) text += fmt::format("Variable: {}.\n", option.variable());
  }
  return text;
}

}  // namespace

std::string help_text() {
  std::string text =
      fmt::format("Usage: idistrun [options] PROGRAM [arguments]\n\n{}\n{}\nExamples:\n", purpose, describe_options());
  for (const auto& [command, meaning] : examples) text += fmt::format("  {}\n      {}\n", command, meaning);
  return fmt::format("{}\n{}\n\nExit codes: {}\n", text, spelling_rules, exit_code_rules);
}

std::string manual_page(std::string_view version) {
  return fmt::format(R"(.TH IDISTRUN 1 "" "{}" "User Commands"
.nh
.ad l
.SH NAME
idistrun \- start and supervise the workers of a distributed job
.SH SYNOPSIS
.B idistrun
[\fIoptions\fR] \fIPROGRAM\fR [\fIarguments\fR]
.SH DESCRIPTION
{}
A Python script runs under Python, and any other PROGRAM is executed.
When the job fails, every node names the rank that caused it, and no worker is left running.
.SH OPTIONS
{}
{}.SH ENVIRONMENT
{}.SH EXIT STATUS
0 if every worker returned 0. Otherwise
{}
.SH EXAMPLES
{}.SH SEE ALSO
The full manual is the folder \fIdocs\fR, in the sources. The tarball and the .deb put it in \fIshare/doc/idistrun\fR.
)",
                     version, roff(purpose), roff(spelling_rules), roff_options(), roff_list(variables_read),
                     roff(exit_code_rules), roff_list(examples));
}

}  // namespace idistrun::cli
