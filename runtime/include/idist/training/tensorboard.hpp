// Event files for TensorBoard.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>

#pragma GCC visibility push(default)
namespace idist {

struct TensorBoardOptions {
  /// TensorBoard hides what earlier starts of this run logged from this step on. Give it at the first start too,
  /// since TensorBoard acts only from the second that it sees.
  std::optional<std::int64_t> purge_step;
  /// The rank that writes. On the others every call does nothing.
  int rank = 0;
};

/// Starts a new event file in `directory`. Each event reaches the file before its call returns.
/// If writing fails later, it warns once and logs no more, since a plot is not worth a job.
class TensorBoardLogger {
 public:
  explicit TensorBoardLogger(const std::filesystem::path& directory, const TensorBoardOptions& options = {});

  void add_scalar(std::string_view tag, double value, std::int64_t step);
  /// TensorBoard renders the text as Markdown.
  void add_text(std::string_view tag, std::string_view text, std::int64_t step = 0);

 private:
  void write_event(std::int64_t step, const std::string& fields);

  std::filesystem::path path_;
  std::ofstream file_;
};

}  // namespace idist
#pragma GCC visibility pop
