// Subsets of the job's ranks. Every rank that the API takes or returns is a rank of the whole job, unless it says so.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace idist {

namespace detail {
struct Access;
class Communicator;
}  // namespace detail

/// A handle that is cheap to copy. A group lasts until finalize(), and serves one thread at a time.
class Group {
 public:
  /// All ranks of the job.
  Group() = default;

  /// The members, in ascending order.
  const std::vector<int>& ranks() const;
  /// The number of members.
  int size() const;
  /// This process's position in ranks(), or -1 if it is no member.
  int rank() const;
  /// A call by a process that is no member sends nothing, and returns its own input in the usual result type.
  bool is_member() const { return rank() >= 0; }

 private:
  friend struct detail::Access;
  explicit Group(std::shared_ptr<detail::Communicator> communicator) : communicator_(std::move(communicator)) {}
  std::shared_ptr<detail::Communicator> communicator_;
};

/// For new_group(). What is left out is the job's.
struct GroupOptions {
  /// "gloo", "shm", "nccl" or the job's own.
  std::optional<std::string> backend;
  std::optional<std::chrono::milliseconds> timeout;
};

/// Makes a group of distinct ranks, given in any order. All ranks of the job call it alike, members or not.
Group new_group(std::vector<int> ranks);
Group new_group(std::vector<int> ranks, const GroupOptions& options);

}  // namespace idist
#pragma GCC visibility pop
