#include "rendezvous/net/key_file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <span>
#include <stdexcept>
#include <system_error>

#include "rendezvous/net/framing.hpp"

namespace idistrun::net {
namespace {

constexpr std::size_t new_key_bytes = 32;
constexpr std::size_t key_size_limit = std::size_t{64} << 10;

using File = std::unique_ptr<FILE, int (*)(FILE*)>;

[[noreturn]] void refuse_key(const std::string& cause) {
  throw std::runtime_error(
      fmt::format("a job on several machines needs a secret, but {}\n    give every node the same --secret-file or "
                  "IDIST_SECRET, or --trust-network if all who can reach the nodes may run code as you",
                  cause));
}

[[noreturn]] void refuse_key(const char* verb, const std::string& path, int error) {
  refuse_key(fmt::format("{} cannot be {}: {}", path, verb, std::generic_category().message(error)));
}

// Root may work in another user's home, as under sudo or in a container. The key there is that user's.
uid_t rightful_owner(const std::filesystem::path& key) {
  struct stat home{};
  return geteuid() == 0 && stat(key.parent_path().parent_path().c_str(), &home) == 0 ? home.st_uid : geteuid();
}

// The file gets its name only when it is whole, and link, unlike rename, never replaces another node's.
void make_key_file(const std::filesystem::path& path) {
  const uid_t owner = rightful_owner(path);
  const auto hand_over = [&](const char* made) { return owner == geteuid() || lchown(made, owner, -1) == 0; };
  if (const auto folder = path.parent_path(); mkdir(folder.c_str(), S_IRWXU) == 0) {
    hand_over(folder.c_str());
  } else if (errno != EEXIST) {
    refuse_key("made", path, errno);
  }

  const std::string bytes = random_bytes(new_key_bytes);
  const std::string key = fmt::format("{:02x}\n", fmt::join(std::as_bytes(std::span(bytes)), ""));
  std::string draft = path.string() + ".XXXXXX";
  const int file = mkostemp(draft.data(), O_CLOEXEC);
  if (file < 0) refuse_key("made", path, errno);
  errno = ENOSPC;  // if the write is short
  const bool is_made = ::write(file, key.data(), key.size()) == std::ssize(key) && fsync(file) == 0 &&
                       hand_over(draft.c_str()) && (link(draft.c_str(), path.c_str()) == 0 || errno == EEXIST);
  const int error = errno;
  close(file);
  unlink(draft.c_str());
  if (!is_made) refuse_key("made", path, error);
}

}  // namespace

std::string key_file_path() {
  const char* home = std::getenv("HOME");
  if (!home || *home != '/') {
    const passwd* account = getpwuid(geteuid());
    home = account ? account->pw_dir : nullptr;
  }
  return home ? std::filesystem::path(home) / ".idistrun" / "key" : "";
}

std::string read_key_file(const std::string& path) {
  if (path.empty()) refuse_key("this user has no home folder in which to keep one");
  if (access(path.c_str(), F_OK) != 0 && errno == ENOENT) make_key_file(path);
  const File file(std::fopen(path.c_str(), "re"), std::fclose);
  struct stat facts{};
  if (!file || fstat(fileno(file.get()), &facts) != 0) refuse_key("read", path, errno);
  if (facts.st_uid != rightful_owner(path) && facts.st_uid != geteuid()) {
    refuse_key(path + " belongs to another user; remove it, and a new one is made");
  }
  if ((facts.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    refuse_key(fmt::format("other users have access to {0}; remove it for a new one, or run: chmod 600 {0}", path));
  }

  std::string text(key_size_limit, '\0');
  text.resize(std::fread(text.data(), 1, text.size(), file.get()));
  if (std::ferror(file.get()) != 0) refuse_key("read", path, errno);
  return text;
}

}  // namespace idistrun::net
