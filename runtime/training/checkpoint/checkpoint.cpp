#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cmath>
#include <idist/context.hpp>
#include <idist/training/checkpoint.hpp>
#include <idist/values.hpp>

#include "runtime/supervision/warning.hpp"
#include "runtime/training/checkpoint/checkpoint_files.hpp"
#include "runtime/training/checkpoint/commits.hpp"
#include "runtime/training/checkpoint/tracked.hpp"

namespace idist {
namespace {

namespace fs = std::filesystem;
using namespace detail;

constexpr const char* damaged = " is damaged, cut short or no checkpoint";

// Runs `find` on the group's first rank. All ranks return its path, or throw its error.
std::optional<fs::path> on_first_rank(const Group& group, const std::function<std::optional<fs::path>()>& find) {
  std::string outcome;
  try {
    if (group.rank() == 0) outcome = "+" + find().value_or("").string();
  } catch (const std::exception& error) {
    outcome = std::string("-") + error.what();
  }
  outcome = broadcast(outcome, group.ranks().front(), group);
  if (outcome.front() == '-') throw CheckpointError(outcome.substr(1));
  return outcome.size() > 1 ? std::optional<fs::path>(outcome.substr(1)) : std::nullopt;
}

void set_aside(const fs::path& path, const char* suffix) {
  std::error_code failure;
  fs::rename(path, path.string() + suffix, failure);
  if (failure) warn("cannot rename " + path.string() + ": " + failure.message());
}

// Reads the last whole checkpoint into `bytes`, if it is later than the step that is `committed`.
std::optional<fs::path> read_latest(const fs::path& directory, const std::string& prefix, bool tidy, std::string& bytes,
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
    auto content = read_sealed(file.path);
    if (!content) {
      broken.push_back(file.path);
      continue;
    }
    pass_over_broken(file.path);
    bytes = std::move(*content);
    return file.path;
  }
  if (committed) pass_over_broken("the last commit");
  if (committed || broken.empty()) return std::nullopt;
  throw CheckpointError(broken.front().string() + damaged +
                        ", and there is no whole one before it; to start over, remove the " + prefix +
                        "_*.pt files there");
}

// Gives all ranks the first one's bytes, in pieces that every backend can send.
at::Tensor share(std::string& bytes, const Group& group) {
  constexpr std::int64_t piece = std::int64_t{1} << 28;
  const int first = group.ranks().front();
  const std::int64_t size = broadcast(static_cast<std::int64_t>(bytes.size()), first, group);
  bytes.resize(size);
  const at::Tensor all = at::from_blob(bytes.data(), {size}, at::kByte);
  for (std::int64_t start = 0; start < size; start += piece)
    broadcast(all.slice(0, start, start + piece), first, group);
  return all;
}

std::int64_t apply(const fs::path& path, std::string bytes, const CheckpointOptions& options,
                   const TrackedObjects& objects) try {
  const SavedState saved = read_archive(share(bytes, options.group));
  // Ranks that the saving job did not have keep their own generators.
  const auto rank = static_cast<std::size_t>(options.group.rank());
  const bool has_states = options.restore_rng && rank < saved.random_states.size();
  restore(objects, saved, has_states ? saved.random_states[rank] : std::vector<at::Tensor>());
  return saved.step;
} catch (const CheckpointError& error) {
  throw CheckpointError("cannot load " + path.string() + ": " + error.what());
} catch (const c10::Error& error) {
  throw CheckpointError("cannot load " + path.string() + ": " + error.what_without_backtrace());
}

// Keeps the best or the last files, and sets aside those of `earlier` that lie ahead of this run.
void prune(const CheckpointOptions& options, const SavedState& saved, const std::vector<CheckpointFile>& earlier) {
  const bool scored = saved.score.has_value();
  std::size_t kept = 0;
  for (const CheckpointFile& file : list_checkpoints(options.directory, options.prefix, scored)) {
    if (!scored && file.step > saved.step) {
      if (std::ranges::count(earlier, file.path, &CheckpointFile::path) == 0) continue;
      warn(c10::str(file.path.string(), " lies ahead of this run's step ", saved.step,
                    "; renaming it to end in .superseded"));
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

std::optional<fs::path> save_objects(const TrackedObjects& objects, const CheckpointOptions& options, std::int64_t step,
                                     std::optional<double> score) {
  // The only files that a save may take for an earlier run's. They are listed before the ranks give their state, which
  // shows that the job was still whole afterwards. A writer that is frozen from then on, and wakes when the job has
  // gone on without it, thus leaves its successor's files alone.
  std::vector<fs::path> partial;
  std::vector<CheckpointFile> earlier;
  on_first_rank(options.group, [&] {
    partial = list_partial_files(options.directory, options.prefix);
    earlier = list_checkpoints(options.directory, options.prefix, /*scored=*/false);
    return std::nullopt;
  });
  SavedState saved = capture(objects, options.group);
  saved.step = step;
  saved.score = score;
  return on_first_rank(options.group, [&]() -> std::optional<fs::path> {
    if (score && !is_among_best(options, step, *score)) return std::nullopt;
    fs::path path = options.directory / checkpoint_name(options.prefix, step, score);
    std::error_code ignored;
    for (const fs::path& file : partial) fs::remove(file, ignored);
    write_sealed(path, [&](const ByteSink& sink) { write_archive(saved, sink); });
    prune(options, saved, earlier);
    return path;
  });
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

Checkpoint& Checkpoint::add(const std::string& name, detail::Tracked object) {
  if (name == header_key || !tracked_.emplace(name, std::move(object)).second) {
    throw Error("the name '" + name + "' is taken in this checkpoint");
  }
  return *this;
}

fs::path Checkpoint::save(std::int64_t step) const { return *save_objects(tracked_, options_, step, std::nullopt); }

std::optional<fs::path> Checkpoint::save_if_best(std::int64_t step, double score) const {
  return save_objects(tracked_, options_, step, score);
}

void Checkpoint::commit(std::int64_t step) const {
  if (options_.group.size() != get_world_size())
    throw Error("commit() needs all ranks; use a Checkpoint with no group, whose commits keep each rank's own objects");
  commits_->commit(tracked_, step);
}

std::optional<std::int64_t> Checkpoint::resume() const {
  const auto last = options_.group.size() == get_world_size() ? commits_->last() : std::nullopt;
  const auto committed = last && last->status == "found" ? std::optional(last->step) : std::nullopt;
  std::string bytes;
  const auto path = on_first_rank(options_.group, [&] {
    return read_latest(options_.directory, options_.prefix, /*tidy=*/true, bytes, committed);
  });
  if (last && !committed) {
    const std::string loss =
        c10::str("the commit of step ", last->step, " is no longer whole, since more than one node ",
                 "was lost or a file of --state-dir is missing");
    if (!path)
      throw CheckpointError(loss + ", and " + options_.directory.string() + " has no checkpoint; start a new job");
    if (options_.group.rank() == 0) warn(loss + "; using " + path->string());
  }
  if (path) {
    commits_->resumed_from = *path;
    return apply(*path, std::move(bytes), options_, tracked_);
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
  std::string bytes;
  const auto found = on_first_rank(options_.group, [&]() -> std::optional<fs::path> {
    if (fs::is_directory(path)) return read_latest(path, options_.prefix, /*tidy=*/false, bytes);
    auto content = read_sealed(path);
    if (!content) throw CheckpointError(path.string() + damaged);
    bytes = std::move(*content);
    return path;
  });
  if (!found) throw CheckpointError(path.string() + " holds no " + options_.prefix + "_STEP.pt");
  return apply(*found, std::move(bytes), options_, tracked_);
}

std::optional<fs::path> Checkpoint::best() const {
  return on_first_rank(options_.group, [&]() -> std::optional<fs::path> {
    for (const CheckpointFile& file : list_checkpoints(options_.directory, options_.prefix, /*scored=*/true)) {
      if (read_sealed(file.path)) return file.path;
      warn(file.path.string() + damaged + "; renaming it to end in .corrupt");
      set_aside(file.path, ".corrupt");
    }
    return std::nullopt;
  });
}

}  // namespace idist
