#include "runtime/training/checkpoint/checkpoint_files.hpp"

#include <fcntl.h>
#include <spdlog/fmt/fmt.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <idist/training/checkpoint_error.hpp>
#include <random>
#include <tuple>

#include "runtime/base/descriptor.hpp"

namespace idist::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view extension = ".pt";
constexpr std::string_view score_mark = "_score=";
constexpr std::string_view partial_extension = ".partial";

// A ZIP archive ends with its comment's length, in two bytes, and the comment. The seal is both.
constexpr std::size_t length_bytes = 2;
constexpr std::size_t comment_bytes = std::string_view("idist crc32=01234567").size();

std::string seal_for(uLong crc) { return fmt::format("{:c}{:c}idist crc32={:08x}", comment_bytes, 0, crc); }

uLong add_to_crc(uLong crc, std::string_view data) {
  return data.empty() ? crc : crc32_z(crc, reinterpret_cast<const Bytef*>(data.data()), data.size());
}

// Takes a number off the front of `text`.
template <class Number>
std::optional<Number> take_number(std::string_view& text) {
  Number number{};
  const auto [end, failure] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (failure != std::errc()) return std::nullopt;
  text.remove_prefix(end - text.data());
  return number;
}

std::optional<CheckpointFile> parse_name(const fs::path& path, const std::string& prefix) {
  const std::string name = path.stem();
  if (path.extension() != extension || !name.starts_with(prefix + "_")) return std::nullopt;
  std::string_view rest = std::string_view(name).substr(prefix.size() + 1);
  const auto step = take_number<std::int64_t>(rest);
  std::optional<double> score;
  if (rest.starts_with(score_mark)) {
    rest.remove_prefix(score_mark.size());
    score = take_number<double>(rest);
    if (!score || std::isnan(*score)) return std::nullopt;
  }
  if (!step || !rest.empty()) return std::nullopt;
  return CheckpointFile{path, *step, score};
}

std::vector<fs::path> entries_of(const fs::path& directory) {
  std::error_code failure;
  std::vector<fs::path> paths;
  for (fs::directory_iterator entry(directory, failure), end; entry != end; entry.increment(failure)) {
    paths.push_back(entry->path());
  }
  if (failure && failure != std::errc::no_such_file_or_directory) {
    throw CheckpointError("cannot list " + directory.string() + ": " + failure.message());
  }
  return paths;
}

// Keeps the first error instead of throwing it, because LibTorch's ZIP writer also writes from its destructor.
class PartialFile {
 public:
  explicit PartialFile(const fs::path& final_path)
      : path_(final_path.string() + "." + std::to_string(std::random_device()()) + std::string(partial_extension)),
        file_(::open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
    note(file_.get());
  }
  ~PartialFile() { ::unlink(path_.c_str()); }

  void write(std::string_view data) {
    while (error_ == 0 && !data.empty()) {
      const ssize_t written = ::write(file_.get(), data.data(), data.size());
      if (written < 0 && errno == EINTR) continue;
      if (note(written)) data.remove_prefix(written);
    }
  }

  // Returns an errno, or 0.
  int commit(const fs::path& final_path) {
    // Network file systems may report a full disk only at fsync or close.
    if (error_ == 0) note(::fsync(file_.get()));
    if (error_ == 0) note(::close(file_.release()));
    if (error_ == 0) note(::rename(path_.c_str(), final_path.c_str()));
    if (error_ == 0) file_ = Descriptor(::open(final_path.parent_path().c_str(), O_RDONLY | O_CLOEXEC));
    // Some file systems cannot sync a directory, and say so with EINVAL.
    if (error_ == 0 && note(file_.get()) && ::fsync(file_.get()) < 0 && errno != EINVAL) error_ = errno;
    return error_;
  }

 private:
  bool note(ssize_t result) {
    if (result < 0) error_ = errno;
    return result >= 0;
  }

  fs::path path_;
  Descriptor file_;
  int error_ = 0;
};

}  // namespace

std::string checkpoint_name(const std::string& prefix, std::int64_t step, std::optional<double> score) {
  std::string name = prefix + "_" + std::to_string(step);
  if (score) {
    std::array<char, 32> digits{};
    name.append(score_mark)
        .append(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), *score).ptr);
  }
  return name.append(extension);
}

std::vector<CheckpointFile> list_checkpoints(const fs::path& directory, const std::string& prefix, bool scored) {
  std::vector<CheckpointFile> files;
  for (const fs::path& path : entries_of(directory)) {
    if (auto file = parse_name(path, prefix); file && file->score.has_value() == scored) files.push_back(*file);
  }
  // Of equal scores, the earlier is the better.
  std::ranges::sort(files, std::greater(), [&](const CheckpointFile& file) {
    return std::tuple(file.score, scored ? -file.step : file.step);
  });
  return files;
}

std::vector<fs::path> list_partial_files(const fs::path& directory, const std::string& prefix) {
  std::vector<fs::path> paths = entries_of(directory);
  std::erase_if(paths, [&](const fs::path& path) {
    return path.extension() != partial_extension || !parse_name(path.stem().stem(), prefix);
  });
  return paths;
}

void write_sealed(const fs::path& path, const std::function<void(const ByteSink&)>& fill) {
  std::error_code failure;
  fs::create_directories(path.parent_path(), failure);
  if (failure) throw CheckpointError("cannot create " + path.parent_path().string() + ": " + failure.message());

  PartialFile file(path);
  uLong crc = 0;
  const auto write = [&](std::string_view data) {
    crc = add_to_crc(crc, data);
    file.write(data);
  };
  // The last bytes are held back, for the seal to replace them.
  std::string held;
  fill([&](std::string_view data) {
    if (data.size() < length_bytes) {
      held += data;
      return;
    }
    write(held);
    write(data.substr(0, data.size() - length_bytes));
    held = data.substr(data.size() - length_bytes);
  });
  write(std::string_view(held).substr(0, held.size() - length_bytes));
  file.write(seal_for(crc));
  if (const int error = file.commit(path)) {
    throw CheckpointError("cannot write " + path.string() + ": " + std::strerror(error) +
                          "; earlier checkpoints are untouched");
  }
}

std::optional<std::string> read_sealed(const fs::path& path) {
  std::error_code failure;
  const std::uintmax_t size = fs::file_size(path, failure);
  if (failure) throw CheckpointError("cannot read " + path.string() + ": " + failure.message());
  std::string bytes(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(bytes.data(), static_cast<std::streamsize>(size))) {
    throw CheckpointError("cannot read " + path.string() + ": " + std::strerror(errno));
  }
  if (size < length_bytes + comment_bytes) return std::nullopt;
  const std::string_view body = std::string_view(bytes).substr(0, size - length_bytes - comment_bytes);
  if (!bytes.ends_with(seal_for(add_to_crc(0, body)))) return std::nullopt;
  return bytes;
}

}  // namespace idist::detail
