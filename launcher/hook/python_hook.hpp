// The hook that Python workers find through PYTHONPATH (sitecustomize.py). It is a zip archive in this
// process's memory, which they read through /proc, so it needs no writable folder and cannot be left behind.
#pragma once

#include "launcher/job/spec.hpp"
#include "launcher/process/descriptor.hpp"

namespace idistrun::hook {

class PythonHook {
 public:
  using Files = std::map<std::string, std::string_view>;

  // If the archive cannot be made, workers go without. With `fork_server`, it is the archive of that, with its files.
  explicit PythonHook(const job::JobSpec& spec, Files fork_server = {});

  // Empty if there is no archive.
  std::string path() const;
  void add_to(cli::Environment& variables) const;

 private:
  std::optional<std::string> inherited_path_;
  process::Descriptor archive_;  // none under --no-inspect
};

}  // namespace idistrun::hook
