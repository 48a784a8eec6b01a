// Reads the error out of the end of a worker's output, or out of its error file.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace idistrun::diagnosis {

inline constexpr std::size_t error_file_limit = std::size_t{1} << 20;
inline constexpr std::size_t record_text_limit = std::size_t{32} << 10;

struct LastWords {
  std::vector<std::string> lines;  // a few, for the report
  bool is_exception = false;
  bool is_uncaught = false;       // for certain
  bool is_communication = false;  // the error is what a rank sees when a peer has gone
};

// A traceback may be of an exception that was handled long ago. It counts if PyTorch marked it as uncaught, if nothing
// follows it, or if the process ended as Python does after one.
LastWords read_output(std::string_view tail, bool ended_like_python);

// What torch's @record, or the idist library, wrote to TORCHELASTIC_ERROR_FILE.
struct Record {
  std::string message;
  std::string callstack;
  std::string timestamp;
  std::optional<bool> is_communication;
};

std::optional<Record> parse_record(std::string_view text);
LastWords read_record(const Record& record);

}  // namespace idistrun::diagnosis
