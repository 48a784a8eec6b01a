#include <algorithm>
#include <cmath>
#include <idist/context.hpp>
#include <idist/training/checkpoint.hpp>
#include <idist/values.hpp>

#include "runtime/supervision/warning.hpp"
#include "runtime/training/checkpoint/checkpoint_files.hpp"
#include "runtime/training/checkpoint/commits.hpp"
#include "runtime/training/checkpoint/optimizer_entry.hpp"
#include "runtime/training/checkpoint/saving.hpp"
#include "runtime/training/checkpoint/shared_state.hpp"
#include "runtime/training/parallel/join.hpp"
#include "runtime/training/parallel/shards.hpp"
#include "runtime/training/replicas/membership.hpp"

namespace idist {
namespace {

namespace fs = std::filesystem;
using namespace detail;

constexpr const char* damaged = " is damaged, cut short or no checkpoint";

void set_aside(const fs::path& path, const char* suffix) {
  std::error_code failure;
  fs::rename(path, path.string() + suffix, failure);
  if (failure) warn("cannot rename " + path.string() + ": " + failure.message());
}

// Opens the last whole checkpoint as `opened`, if it is later than the step that is `committed`.
std::optional<fs::path> open_latest(const fs::path& directory, const std::string& prefix, bool tidy,
                                    std::optional<MappedFile>& opened,
                                    std::optional<std::int64_t> committed = std::nullopt) {
  std::vector<fs::path> broken;
  const auto pass_over_broken = [&](const std::string& used) {
    for (const fs::path& path : broken) {
      warn(path.string() + damaged + "; using " + used);
      // Left in place, it would count among those that are kept.
      if (tidy) set_aside(path, ".corrupt");
    }
  };
  for (const CheckpointFile& file : list_checkpoints(directory, prefix, /*scored=*/false)) {
    if (committed && file.step <= *committed) break;
    opened = open_sealed(file.path);
    if (!opened) {
      broken.push_back(file.path);
      continue;
    }
    pass_over_broken(file.path);
    return file.path;
  }
  if (committed) pass_over_broken("the last commit");
  if (committed || broken.empty()) return std::nullopt;
  throw CheckpointError(broken.front().string() + damaged +
                        ", and there is no whole one before it; to start over, remove the " + prefix +
                        "_*.pt files there");
}

// What this rank is to load. Throws alike on ranks that track alike.
SavedState::Entries entries_for(const SavedState& saved, const TrackedObjects& objects, const Group& group) {
  SavedState::Entries entries = saved.entries;
  const std::size_t ranks = saved.random_states.size();
  if (std::cmp_equal(ranks, group.size())) {
    if (saved.own_entries.empty()) return entries;
    for (const auto& [name, entry] : saved.own_entries[group.rank()]) entries[name] = entry;
    return entries;
  }
  for (const auto& [name, object] : objects) {
    const bool differed = std::ranges::any_of(saved.own_entries, [&](const auto& own) { return own.contains(name); });
    if (!differed && !(object.is_per_rank && entries.contains(name))) continue;
    const std::string fact =
        c10::str("'", name, "' was saved for each of ", ranks, " ranks, and there are ", group.size(), " now");
    if (object.is_per_rank && !object.is_optional) {
      throw CheckpointError(fact + "; use as many ranks, or track it with {.optional = true} to start it afresh");
    }
    if (object.is_per_rank) entries.erase(name);
    if (group.rank() == 0)
      warn(fact + (object.is_per_rank ? ", so it stays as it is" : ", so all get the first one's"));
  }
  return entries;
}

std::int64_t apply(const fs::path& path, const std::optional<MappedFile>& file, const CheckpointOptions& options,
                   const TrackedObjects& objects) try {
  const Group& group = options.group;
  SavedState held;
  on_first_rank(group, [&] {
    try {
      held = read_archive(*file);
    } catch (const c10::Error& error) {
      throw CheckpointError(error.what_without_backtrace());
    }
    return std::nullopt;
  });
  SharedState shared(held, group.ranks().front(), group, [&] { file->release(); });
  const SavedState& saved = shared.saved();
  // Ranks that the saving job did not have keep their own generators.
  const auto rank = static_cast<std::size_t>(group.rank());
  const bool has_states = options.restore_rng && rank < saved.random_states.size();
  restore(objects, entries_for(saved, objects, group),
          has_states ? saved.random_states[rank] : std::vector<at::Tensor>(), shared, group);
  return saved.step;
} catch (const CheckpointError& error) {
  throw CheckpointError("cannot load " + path.string() + ": " + error.what());
}

// Keeps the best or the last files, and sets aside those of `earlier` that lie ahead of this run.
void prune(const CheckpointOptions& options, std::int64_t step, bool scored,
           const std::vector<CheckpointFile>& earlier) {
  std::size_t kept = 0;
  for (const CheckpointFile& file : list_checkpoints(options.directory, options.prefix, scored)) {
    if (!scored && file.step > step) {
      if (std::ranges::count(earlier, file.path, &CheckpointFile::path) == 0) continue;
      warn(
          c10::str(file.path.string(), " lies ahead of this run's step ", step, "; renaming it to end in .superseded"));
      set_aside(file.path, ".superseded");
    } else if (++kept > options.keep && options.keep > 0) {
      std::error_code failure;
      fs::remove(file.path, failure);
      if (failure) warn("cannot remove " + file.path.string() + ": " + failure.message());
    }
  }
}

bool is_among_best(const CheckpointOptions& options, std::int64_t step, double score) {
  const auto files = list_checkpoints(options.directory, options.prefix, /*scored=*/true);
  const auto ahead = std::ranges::count_if(files, [&](const CheckpointFile& file) {
    return *file.score > score || (*file.score == score && file.step < step);
  });
  return !std::isnan(score) && (options.keep == 0 || std::cmp_less(ahead, options.keep));
}

}  // namespace

Checkpoint::Checkpoint(CheckpointOptions options) : options_(std::move(options)) {
  if (options_.directory.empty()) options_.directory = ".";
  if (options_.prefix.empty() || options_.prefix.find('/') != std::string::npos) {
    throw Error("a checkpoint's prefix must be the start of a file's name, not '" + options_.prefix + "'");
  }
  if (!options_.group.is_member()) throw Error("this rank is no member of the checkpoint's group");
  commits_ = std::make_shared<Commits>(options_);
}

void Checkpoint::add(const std::string& name, Tracked object, const TrackOptions& options) {
  object.is_per_rank = options.per_rank;
  object.is_optional = options.optional;
  if (name == header_key || !tracked_.emplace(name, std::move(object)).second) {
    throw Error("the name '" + name + "' is taken in this checkpoint");
  }
}

fs::path Checkpoint::save(std::int64_t step) const { return *write(JoinCall::Save, step); }

void Checkpoint::save_async(std::int64_t step) const { write(JoinCall::SaveAsync, step); }

std::optional<fs::path> Checkpoint::save_if_best(std::int64_t step, double score) const {
  return write(JoinCall::SaveIfBest, step, score);
}

void Checkpoint::wait() const { attached<BackgroundSave>(options_.group)->wait(); }

std::optional<fs::path> Checkpoint::write(JoinCall call, std::int64_t step, double given_score) const {
  const Group& group = options_.group;
  check_joined("Checkpoint::save");
  if (Join* join = Join::of(group)) {
    join->announce(call, this, step);
    join->catch_up();
    given_score = broadcast(given_score, join->source(), group);
  }
  const PurposeScope scope(Purpose::Save, group);
  wait();
  const auto score = call == JoinCall::SaveIfBest ? std::optional(given_score) : std::nullopt;

  // The only files that a save may take for an earlier run's. They are listed before the ranks give their state, which
  // shows that the job was still whole afterwards. A writer that is frozen from then on, and wakes when the job has
  // gone on without it, thus leaves its successor's files alone.
  std::vector<fs::path> partial;
  std::vector<CheckpointFile> earlier;
  auto path = on_first_rank(group, [&]() -> std::optional<fs::path> {
    if (score && !is_among_best(options_, step, *score)) return std::nullopt;
    partial = list_partial_files(options_.directory, options_.prefix);
    earlier = list_checkpoints(options_.directory, options_.prefix, /*scored=*/false);
    fs::path chosen = options_.directory / checkpoint_name(options_.prefix, step, score);
    make_folder_for(chosen);
    return chosen;
  });
  if (!path) return path;

  const bool is_async = call == JoinCall::SaveAsync;
  auto saving = std::make_shared<Saving>(tracked_, group, step, score, /*copies=*/is_async);
  auto finish = [=, saving = std::move(saving), options = options_](const Group& members) {
    std::error_code ignored;
    for (const fs::path& file : partial) fs::remove(file, ignored);
    saving->write(*path, members, [&] { prune(options, step, score.has_value(), earlier); });
  };
  is_async ? attached<BackgroundSave>(group)->start(group, std::move(finish)) : finish(group);
  return path;
}

TrackedObjects Checkpoint::missed_state(const Group& joining) {
  TrackedObjects objects = have_same_ranks(options_.group, joining) ? tracked_ : TrackedObjects();
  for (auto& [_, tracked] : objects) {
    const auto* optimizer = std::get_if<torch::optim::Optimizer*>(&tracked.object);
    if (optimizer != nullptr) tracked.object = missed_state_of(**optimizer).object;
  }
  return objects;
}

std::vector<at::Tensor> Checkpoint::trained_tensors() {
  std::vector<at::Tensor> all;
  for (const auto& [_, tracked] : tracked_) {
    const auto* optimizer = std::get_if<torch::optim::Optimizer*>(&tracked.object);
    if (optimizer != nullptr && !tracked.is_per_rank)
      std::ranges::copy(parameters_of(**optimizer), std::back_inserter(all));
  }
  return all;
}

void Checkpoint::stand_in(JoinCall call, std::int64_t step) {
  if (call == JoinCall::Commit) return commit(step);
  write(call, step);
}

bool Checkpoint::stands_in_for(JoinCall call, const Group& joining) const {
  return call >= JoinCall::Save && call <= JoinCall::Commit && have_same_ranks(options_.group, joining);
}

void Checkpoint::commit(std::int64_t step) const {
  if (options_.group.size() != get_world_size())
    throw Error("commit() needs all ranks; use a Checkpoint with no group, whose commits keep each rank's own objects");
  if (Join* join = Join::of(options_.group); join && commits_->are_kept()) {
    join->announce(JoinCall::Commit, this, step);
    join->catch_up();
  }
  commits_->commit(tracked_, step);
}

std::optional<std::int64_t> Checkpoint::resume() const {
  const PurposeScope scope(Purpose::Load, options_.group);
  wait();
  const auto last = options_.group.size() == get_world_size() ? commits_->last() : std::nullopt;
  const auto committed = last && last->status == "found" ? std::optional(last->step) : std::nullopt;
  std::optional<MappedFile> file;
  const auto path = on_first_rank(
      options_.group, [&] { return open_latest(options_.directory, options_.prefix, /*tidy=*/true, file, committed); });
  if (last && !committed) {
    const std::string loss =
        c10::str("the commit of step ", last->step, " is no longer whole, since more than one node ",
                 "was lost or a file of --state-dir is missing");
    if (!path)
      throw CheckpointError(loss + ", and " + options_.directory.string() + " has no checkpoint; start a new job");
    if (options_.group.rank() == 0) warn(loss + "; using " + path->string());
  }
  if (path) {
    const std::int64_t step = apply(*path, file, options_, tracked_);
    commits_->resumed_from = *path;
    return step;
  }
  if (!last) return std::nullopt;
  try {
    commits_->restore(tracked_, options_.restore_rng);
  } catch (const CheckpointError& error) {
    throw CheckpointError(c10::str("cannot load the commit of step ", last->step, ": ", error.what()));
  }
  commits_->resumed_from = last->from_disk ? "--state-dir" : "memory";
  return last->step;
}

std::string Checkpoint::resumed_from() const { return commits_->resumed_from; }

std::int64_t Checkpoint::load(const fs::path& path) const {
  const PurposeScope scope(Purpose::Load, options_.group);
  wait();
  std::optional<MappedFile> file;
  const auto found = on_first_rank(options_.group, [&]() -> std::optional<fs::path> {
    if (fs::is_directory(path)) return open_latest(path, options_.prefix, /*tidy=*/false, file);
    file = open_sealed(path);
    if (!file) throw CheckpointError(path.string() + damaged);
    return path;
  });
  if (!found) throw CheckpointError(path.string() + " holds no " + options_.prefix + "_STEP.pt");
  return apply(*found, file, options_, tracked_);
}

std::optional<fs::path> Checkpoint::best() const {
  const PurposeScope scope(Purpose::Load, options_.group);
  return on_first_rank(options_.group, [&]() -> std::optional<fs::path> {
    for (const CheckpointFile& file : list_checkpoints(options_.directory, options_.prefix, /*scored=*/true)) {
      if (open_sealed(file.path)) return file.path;
      warn(file.path.string() + damaged + "; renaming it to end in .corrupt");
      set_aside(file.path, ".corrupt");
    }
    return std::nullopt;
  });
}

}  // namespace idist
