// A loop whose length differs between ranks. Before each of the library's calls in it, the ranks tell each other what
// they are about to do. Those that have finished are "idle": they make the same calls, and then catch up.
#pragma once

#include <functional>
#include <idist/training/distributed_data_parallel.hpp>
#include <set>
#include <string>

namespace idist::detail {

class Join {
 public:
  // Collective.
  Join(Group group, const JoinOptions& options);
  Join(const Join&) = delete;
  Join& operator=(const Join&) = delete;
  ~Join();

  // The one under way if it has the ranks of `group`, or else null.
  static Join* of(const Group& group);

  void run(const std::function<void()>& loop);

  // Has the idle ranks call stand_in() on their counterpart of `caller`. On those it does nothing.
  void announce(JoinCall call, const Joinable* caller, std::int64_t argument = 0);
  // Collective. Gives all ranks the source's models, and its state of whatever they agreed on at the start.
  void catch_up();

  // These are as of the last announcement. The source is the first rank that is busy.
  int source() const { return source_; }
  bool has_idle_ranks() const { return busy_ranks_ < group_.size(); }
  double divisor() const { return options_.divide_by_initial_world_size ? group_.size() : busy_ranks_; }
  bool is_idle() const { return is_idle_; }

 private:
  struct Announcement {
    std::int64_t call = 0, position = 0, argument = 0;
  };

  Announcement exchange(const Announcement& mine);
  std::vector<Joinable*> callers_of(JoinCall call) const;
  TrackedObjects missed_state() const;
  void catch_up_value(const std::string& name, const JsonState& value);
  void catch_up_tensors(const std::string& name, const Tracked& object);

  Group group_;
  JoinOptions options_;
  // What differed between the ranks at the start: an object's name, or that, a newline and a key of its state.
  std::set<std::string> private_;
  int source_;
  int busy_ranks_;
  bool is_idle_ = false;
};

}  // namespace idist::detail
