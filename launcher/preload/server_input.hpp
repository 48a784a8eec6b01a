// What the agent hands to the fork server's Python: its files, its command, and the request that makes a worker.
#pragma once

#include <string>
#include <vector>

#include "launcher/hook/python_hook.hpp"
#include "launcher/job/spec.hpp"
#include "launcher/process/spawn.hpp"

namespace idistrun::preload {

// `left_out` names the imports at which earlier servers gave up.
hook::PythonHook server_archive(const job::JobSpec& spec, const std::vector<std::string>& left_out);

// Without descriptors.
process::Command server_command(const job::JobSpec& spec, const hook::PythonHook& archive);

// In a file, since a command can be larger than any socket's buffer. The worker prints `out` and `err` first.
process::Descriptor write_request(const process::Command& command, const std::string& out, const std::string& err);

}  // namespace idistrun::preload
