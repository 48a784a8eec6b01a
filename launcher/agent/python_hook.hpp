// The hook that Python workers find through PYTHONPATH (python/sitecustomize.py). It is a zip archive in this
// process's memory, which they read through /proc, so it needs no writable folder and cannot be left behind.
#pragma once

#include "launcher/job/spec.hpp"
#include "launcher/process/descriptor.hpp"

namespace idistrun::agent {

class PythonHook {
 public:
  // If the archive cannot be made, workers go without.
  explicit PythonHook(const job::JobSpec& spec);

  void add_to(job::Environment& variables) const;

 private:
  std::optional<std::string> inherited_path_;
  process::Descriptor archive_;  // none under --no-inspect
};

}  // namespace idistrun::agent
