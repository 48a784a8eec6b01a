#include "rendezvous/registry/shared_file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <mbedtls/md.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <filesystem>
#include <random>
#include <thread>
#include <vector>

#include "runtime/base/descriptor.hpp"

namespace idistrun::registry {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using FileTime = std::chrono::nanoseconds;  // by the file system's clock, never compared with a node's

constexpr std::string_view file_mark = "idistrun-registry ";
constexpr std::string_view file_start = "idistrun-registry 1 ";
constexpr std::string_view plain_letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";
constexpr std::size_t plain_name_limit = 64;
constexpr std::size_t file_limit = entry_limit + 64;
constexpr auto longest_hold = 1s;
constexpr auto longest_tick = 1s;  // of a file system's clock
constexpr auto lock_retry = 10ms;

[[noreturn]] void fail_on(std::string_view action, const std::string& path, int error = errno) {
  const bool lasts = error == EACCES || error == EPERM || error == EROFS || error == ENOTDIR || error == ELOOP ||
                     error == ENAMETOOLONG;
  throw RegistryError(fmt::format("cannot {} {}: {}{}", action, path, std::generic_category().message(error),
                                  lasts ? "; give a path that you can write to on every node" : ""),
                      lasts);
}

FileTime written_at(const struct stat& facts) {
  return std::chrono::seconds(facts.st_mtim.tv_sec) + FileTime(facts.st_mtim.tv_nsec);
}

std::string file_suffix(const std::string& job) {
  if (job.empty()) return "";
  if (job.size() <= plain_name_limit && job.find_first_not_of(plain_letters) == std::string::npos) return ".job-" + job;
  std::array<unsigned char, 32> digest{};
  mbedtls_md(mbedtls_md_info_from_type(MBEDTLS_MD_SHA256), reinterpret_cast<const unsigned char*>(job.data()),
             job.size(), digest.data());
  return fmt::format(".job={:02x}", fmt::join(digest.begin(), digest.begin() + 16, ""));
}

std::vector<std::string> names_in(const std::string& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator each(folder, error); !error && each != fs::directory_iterator(); each.increment(error)) {
    names.push_back(each->path().filename());
  }
  return names;
}

bool is_draft_name(std::string_view name) {
  return name.size() == 16 && name.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

// A new file, FILE+NAME/NAME, on its way through the lock. It leaves nothing behind.
class DraftFile {
 public:
  explicit DraftFile(const std::string& file) : file_(file), lock_(file + "+lock") {
    std::random_device random;
    name_ = fmt::format("{:08x}{:08x}", random(), random());
    folder_ = file + "+" + name_;
    if (mkdir(folder_.c_str(), 0700) != 0) fail_on("write beside", file);
  }
  DraftFile(const DraftFile&) = delete;
  ~DraftFile() {
    unlink(path().c_str());
    rmdir(folder_.c_str());
  }

  // Returns the file system's time.
  FileTime write(std::string_view bytes) {
    idist::Descriptor descriptor(open(path().c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
    if (!descriptor) fail_on("write beside", file_);
    while (!bytes.empty()) {
      const ssize_t size = ::write(descriptor.get(), bytes.data(), bytes.size());
      if (size < 0) fail_on("write beside", file_);
      bytes.remove_prefix(size);
    }
    // NFS sends the data, and reports a full disk, on closing.
    struct stat facts{};
    if (close(descriptor.release()) != 0 || stat(path().c_str(), &facts) != 0) fail_on("write beside", file_);
    return written_at(facts);
  }

  bool take_lock() {
    if (rename(folder_.c_str(), lock_.c_str()) == 0) {
      folder_ = lock_;
      return true;
    }
    if (errno != ENOTEMPTY && errno != EEXIST) fail_on("make", lock_);
    return false;
  }

  void commit() {
    if (rename(path().c_str(), file_.c_str()) != 0) fail_on("replace", file_);
  }

 private:
  std::string path() const { return folder_ + "/" + name_; }

  std::string file_;
  std::string lock_;
  std::string name_;
  std::string folder_;
};

class SharedFile {
 public:
  SharedFile(std::string path, const std::string& job, RegistryTiming timing)
      : given_(std::move(path)), suffix_(file_suffix(job)), timing_(timing) {}

  ExchangeResult operator()(const std::optional<RegistryEntry>& proposal, Clock::time_point deadline) {
    if (file_.empty()) locate();
    for (Stored stored = read();; stored = read()) {
      const RegistryEntry now = has_expired(stored) ? RegistryEntry() : stored.entry;
      if (!proposal || proposal->version != now.version) return {.entry = now};
      // The time keeps versions apart when somebody removes the file.
      const auto time = std::chrono::system_clock::now().time_since_epoch() / 1us;
      const RegistryEntry next{std::max<std::int64_t>(stored.entry.version + 1, time), proposal->text};
      if (replace(stored.entry.version, next, deadline)) return {.entry = next, .replaced = true};
    }
  }

 private:
  struct Stored {
    RegistryEntry entry;
    FileTime written{};
    Clock::time_point asked;  // it was the entry at some time after this
  };

  void locate() {
    std::error_code error;
    fs::path path = fs::weakly_canonical(given_, error);
    if (error) fail_on("find", given_, error.value());
    if (fs::is_directory(path, error)) path /= "idistrun";
    const std::string folder = path.parent_path(), file = path.string() + suffix_;
    if (access(folder.c_str(), F_OK) != 0) {
      if (errno != ENOENT) fail_on("find", folder);
      throw RegistryError(fmt::format("there is no folder {}; make it, on a file system that all nodes share", folder),
                          true);
    }
    read_clock(file);
    folder_ = folder;
    file_ = file;
    remove_orphans();
  }

  // Drafts of writers that were killed.
  void remove_orphans() {
    const std::string start = fs::path(file_).filename().string() + "+";
    for (const std::string& name : names_in(folder_)) {
      if (!name.starts_with(start) || !is_draft_name(name.substr(start.size()))) continue;
      const fs::path folder = fs::path(folder_) / name;
      struct stat facts{};
      if (lstat(folder.c_str(), &facts) != 0 || !S_ISDIR(facts.st_mode)) continue;
      if (clock_ - written_at(facts) < timing_.lifetime) continue;
      unlink((folder / name.substr(start.size())).c_str());
      rmdir(folder.c_str());
    }
  }

  void read_clock(const std::string& file) {
    const auto before = Clock::now();
    clock_ = DraftFile(file).write("");
    clock_read_at_ = before;
  }

  Stored read() const {
    const auto asked = Clock::now();
    // Opening the folder makes an NFS client drop the names that it has cached, and opening the file its data.
    const idist::Descriptor folder(open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    const idist::Descriptor descriptor(open(file_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
    if (!descriptor && errno == ENOENT) return {};
    struct stat facts{};
    if (!descriptor || fstat(descriptor.get(), &facts) != 0) fail_on("read", file_);
    if (!S_ISREG(facts.st_mode) || std::cmp_greater(facts.st_size, file_limit)) reject();
    std::string bytes(facts.st_size, '\0');
    for (std::size_t got = 0; got < bytes.size();) {
      const ssize_t size = ::read(descriptor.get(), &bytes[got], bytes.size() - got);
      if (size <= 0) fail_on("read", file_, size == 0 ? ESTALE : errno);
      got += size;
    }
    return {parse(bytes), written_at(facts), asked};
  }

  RegistryEntry parse(const std::string& bytes) const {
    if (bytes.empty()) return {};  // as mktemp makes it
    if (!bytes.starts_with(file_mark)) reject();
    if (!bytes.starts_with(file_start)) {
      throw RegistryError(file_ + " is from a newer idistrun; run one version on all nodes, or give another path",
                          true);
    }
    RegistryEntry entry;
    const char* end = std::from_chars(&bytes[file_start.size()], bytes.data() + bytes.size(), entry.version).ptr;
    if (entry.version <= 0 || entry.version > INT64_MAX / 2 || *end != '\n') reject();
    entry.text = bytes.substr(end + 1 - bytes.data());
    return entry;
  }

  [[noreturn]] void reject() const {
    throw RegistryError(file_ + " is not a rendezvous file of idistrun, and is left as it is; give another path", true);
  }

  bool has_expired(const Stored& stored) {
    if (stored.entry.version == 0) return true;
    if (std::exchange(watched_version_, stored.entry.version) != stored.entry.version) watched_since_ = Clock::now();
    // This also ends an entry whose time lies in the future.
    if (stored.asked - watched_since_ > timing_.lifetime) return true;
    const bool has_whole_seconds = stored.written % 1s == 0s;
    const FileTime expiry = stored.written + timing_.lifetime + (has_whole_seconds ? 1s : 0s);
    // The estimate must never lag, or this node would renew an entry that another has seen vanish.
    if (clock_ <= expiry && clock_ + (Clock::now() - clock_read_at_) + longest_tick > expiry) {
      read_clock(file_);
      // It may have been renewed while this process was suspended.
      return clock_ > expiry && read().entry.version == stored.entry.version;
    }
    return clock_ > expiry;
  }

  bool replace(std::int64_t version, const RegistryEntry& next, Clock::time_point deadline) {
    DraftFile draft(file_);
    draft.write(fmt::format("{}{}\n{}", file_start, next.version, next.text));
    while (!draft.take_lock()) {
      if (read().entry.version != version) return false;
      if (Clock::now() > deadline) throw RegistryError(file_ + "+lock stays taken; remove it if no job is running");
      evict_slow_holder();
      std::this_thread::sleep_for(lock_retry);
    }
    if (read().entry.version != version) return false;
    draft.commit();
    return true;
  }

  void evict_slow_holder() {
    for (const std::string& name : names_in(file_ + "+lock")) {
      if (!is_draft_name(name)) continue;
      if (std::exchange(holder_, name) != name) holder_since_ = Clock::now();
      if (Clock::now() - holder_since_ < std::min<Clock::duration>(longest_hold, timing_.timeout / 2)) continue;
      unlink(fmt::format("{}+lock/{}", file_, name).c_str());
    }
  }

  std::string given_;
  std::string suffix_;
  RegistryTiming timing_;
  std::string folder_;
  std::string file_;
  FileTime clock_{};
  Clock::time_point clock_read_at_;
  std::int64_t watched_version_ = 0;
  Clock::time_point watched_since_;
  std::string holder_;
  Clock::time_point holder_since_;
};

}  // namespace

std::unique_ptr<Registry> open_shared_file(const boost::asio::any_io_executor& executor, const std::string& path,
                                           const std::string& job, RegistryTiming timing) {
  return std::make_unique<Registry>(executor, SharedFile(path, job, timing), "the file system of " + path,
                                    timing.timeout);
}

}  // namespace idistrun::registry
