#include "launcher/state/folder.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>

#include "launcher/process/descriptor.hpp"
#include "launcher/state/checksum.hpp"
#include "rendezvous/protocol/json.hpp"

namespace idistrun::state {
namespace {

namespace fs = std::filesystem;
namespace wire = membership::wire;

constexpr int folder_version = 1;
constexpr std::size_t about_limit = std::size_t{64} << 10;
// Where nodes have folders of their own, none of them ever holds a commit in full.
constexpr std::size_t partial_commits_kept = 2;

fs::path path_of(const std::string& folder, const CommitFacts& facts) {
  Checksum name;
  name.process_bytes(facts.name.data(), facts.name.size());
  return fs::path(folder) / fmt::format("commit-{}-{}-{:08x}", facts.id.epoch, facts.id.number, name.checksum());
}

// Two names, since nodes that share the folder may know different things of a commit.
const char* about_file(const Commit& commit) { return commit.is_undecided ? "undecided.json" : "about.json"; }

std::map<std::int64_t, Part> list_parts(const fs::path& path) {
  std::map<std::int64_t, Part> parts;
  for (const fs::directory_entry& file : fs::directory_iterator(path)) {
    const std::string stem = file.path().stem(), extension = file.path().extension();
    std::int64_t part = shared_part;
    std::uint32_t checksum = 0;
    const auto is_number = [](std::string_view digits, auto& number, int base) {
      const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number, base);
      return error == std::errc() && end == digits.end();
    };
    const bool is_part = stem == "shared" || (stem.starts_with("rank-") && is_number(stem.substr(5), part, 10));
    if (is_part && extension.size() == 9 && is_number(extension.substr(1), checksum, 16))
      parts[part] = {std::make_shared<Buffer>(file.path(), checksum), static_cast<std::int64_t>(file.file_size())};
  }
  return parts;
}

// Other nodes may be at work here. They write the facts before any part, and rename a folder before they empty it.
std::optional<Commit> read_commit(const fs::path& path) {
  Commit commit{.parts = list_parts(path)};
  commit.is_undecided = !fs::exists(path / "about.json") && fs::exists(path / "undecided.json");
  const std::string text = process::peek_file(path / about_file(commit), about_limit);
  if (text.empty() && (commit.parts.empty() || !fs::exists(path))) return std::nullopt;
  try {
    if (text.empty()) throw std::runtime_error("it is missing, empty or unreadable");
    const auto about = nlohmann::json::parse(text);
    if (about.at("version") != folder_version)
      throw std::runtime_error("it has a later version of the format, and needs the idistrun that wrote it");
    wire::read(about, commit.facts);
    if (commit.facts.world_size < 1) throw std::runtime_error("it names no ranks");
  } catch (const std::exception& error) {
    throw std::runtime_error(fmt::format("cannot use {}: {}; remove that commit's folder to do without it",
                                         (path / about_file(commit)).string(), error.what()));
  }
  return commit;
}

void check_call(bool has_succeeded) {
  if (!has_succeeded) throw std::system_error(errno, std::generic_category());
}

void write_all(int file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(file, bytes.data(), bytes.size());
    check_call(written > 0);
    bytes.remove_prefix(written);
  }
}

// `fill` returns the file's name.
void write_whole(const fs::path& folder, const std::function<std::string(int file)>& fill) {
  std::string partial = folder / "partial-XXXXXX";
  const idist::Descriptor file(mkostemp(partial.data(), O_CLOEXEC));
  check_call(file.get() >= 0);
  try {
    const std::string name = fill(file.get());
    check_call(fsync(file.get()) == 0);
    fs::rename(partial, folder / name);
  } catch (const std::exception&) {
    unlink(partial.c_str());
    throw;
  }
}

std::string copy_part(int file, std::int64_t number, const Part& part) {
  Checksum checksum;
  std::string piece;
  for (std::int64_t offset = 0; offset < part.size; offset += std::ssize(piece)) {
    read_piece(part, offset, piece);
    checksum.process_bytes(piece.data(), piece.size());
    write_all(file, piece);
  }
  return fmt::format("{}.{:08x}", number == shared_part ? "shared" : fmt::format("rank-{}", number),
                     checksum.checksum());
}

void remove_commit(const fs::path& path) {
  const fs::path removed = path.parent_path() / ("removed-" + path.filename().string());
  std::error_code another_node_is_at_it;
  fs::rename(path, removed, another_node_is_at_it);
  fs::remove_all(removed, another_node_is_at_it);
}

void prune(const std::string& folder, const CommitFacts& written) {
  std::vector<Commit> commits = read_folder(folder);
  std::erase_if(commits, [&](const Commit& each) {
    return each.facts.name != written.name || each.facts.origin != written.origin;
  });
  std::ranges::sort(commits, std::greater(), [](const Commit& each) { return each.facts.id; });
  bool has_whole = false;
  const auto is_whole = [](const Commit& each) {
    return !each.is_undecided && std::ssize(each.parts) == each.facts.world_size + (each.facts.has_shared_part ? 1 : 0);
  };
  for (std::size_t index = 0; index < commits.size(); ++index) {
    if (has_whole || (index >= partial_commits_kept && !is_whole(commits[index])))
      remove_commit(path_of(folder, commits[index].facts));
    has_whole |= is_whole(commits[index]);
  }
}

}  // namespace

std::vector<Commit> read_folder(const std::string& folder) {
  std::vector<Commit> commits;
  if (!fs::exists(folder)) return commits;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (!entry.path().filename().string().starts_with("commit-")) continue;
    try {
      if (auto commit = read_commit(entry.path())) commits.push_back(std::move(*commit));
    } catch (const fs::filesystem_error& error) {
      // Another node has pruned it meanwhile.
      if (error.code() != std::errc::no_such_file_or_directory) throw;
    }
  }
  return commits;
}

void write_to_folder(const std::string& folder, const Commit& commit) {
  const fs::path path = path_of(folder, commit.facts);
  fs::create_directories(folder);
  check_call(mkdir(path.c_str(), S_IRWXU) == 0 || errno == EEXIST);
  write_whole(path, [&](int file) {
    nlohmann::json about = wire::write(commit.facts);
    about["version"] = folder_version;
    write_all(file, wire::json_text(about) + "\n");
    return about_file(commit);
  });
  for (const auto& [number, part] : commit.parts) {
    if (list_parts(path).contains(number)) continue;
    write_whole(path, [&, &number = number, &part = part](int file) { return copy_part(file, number, part); });
  }
  for (const fs::path& each : {path, fs::path(folder)})
    fsync(idist::Descriptor(open(each.c_str(), O_RDONLY | O_CLOEXEC)).get());
  prune(folder, commit.facts);
}

}  // namespace idistrun::state
