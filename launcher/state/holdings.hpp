// The commits that this node has, from one generation to the next. It has at most two of each state in memory: the last
// that has counted, and the next. The buffers of the one before are used for that.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launcher/state/commit.hpp"

namespace idistrun::state {

class Holdings {
 public:
  void set_stored(std::vector<Commit> commits) { stored_ = std::move(commits); }
  const std::vector<Commit>& stored() const { return stored_; }
  std::vector<Holding> inventory() const;
  // Lets go of all but the chosen commits.
  void adopt(const Plan& plan);

  // Null if there is none. It may lack any of its parts.
  Commit* counted(const std::string& name);
  bool has_counted() const;
  // What to write when the job ends, the older of a state first.
  std::vector<const Commit*> worth_writing() const;
  Commit& next(const std::string& name);
  // Of the next commit, with room for that size. Throws std::runtime_error.
  Part& next_part(const std::string& name, std::int64_t part, std::int64_t size);
  // Either way, the next has another number.
  void conclude(const std::string& name, bool has_counted);

 private:
  struct Kept {
    std::optional<Commit> counted;
    Commit next;
  };

  std::map<std::string, Kept> states_;
  std::vector<Commit> stored_;  // in the folder
  std::int64_t epoch_ = 0;
};

}  // namespace idistrun::state
