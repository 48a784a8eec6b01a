#include "runtime/training/checkpoint/checkpoint_files.hpp"

#include <spdlog/fmt/fmt.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <idist/training/checkpoint_error.hpp>
#include <tuple>

#include "runtime/training/weights/formats.hpp"

namespace idist::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view extension = ".pt";
constexpr std::string_view score_mark = "_score=";

// A ZIP archive ends with its comment's length, in two bytes, and the comment. The seal is both.
constexpr std::size_t length_bytes = 2;
constexpr std::string_view seal_mark = "idist crc32=";
constexpr std::size_t comment_bytes = seal_mark.size() + 8;

std::string seal_for(uLong crc) { return fmt::format("{:c}{:c}{}{:08x}", comment_bytes, 0, seal_mark, crc); }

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
  write_whole(path, [&](const ByteSink& file) {
    uLong crc = 0;
    const auto write = [&](std::string_view data) {
      crc = add_to_crc(crc, data);
      file(data);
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
    file(seal_for(crc));
  });
}

std::optional<MappedFile> open_sealed(const fs::path& path) {
  MappedFile file(path);
  const std::string_view bytes = file.bytes();
  const std::string_view body = bytes.substr(0, bytes.size() - std::min(bytes.size(), length_bytes + comment_bytes));
  if (bytes.substr(body.size()).find(seal_mark) != std::string_view::npos) {
    return bytes.ends_with(seal_for(file.crc32_of(body))) ? std::optional(file) : std::nullopt;
  }
  if (!is_whole_weights_file(file)) return std::nullopt;
  throw CheckpointError(path.string() +
                        " is whole, but no Checkpoint wrote it; read it with idist::load_weights, and " +
                        "keep it under another name than those of the checkpoints");
}

}  // namespace idist::detail
