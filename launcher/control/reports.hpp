// What a launcher tells its remote launcher. Reports travel on stderr among the workers' output, behind a mark that the
// remote launcher made up, in lines so short that srun never cuts them when it merges its tasks' streams.
//
// A minute after its tasks have ended, srun drops the output that it still holds, and returns 0. So under srun, a
// launcher ends each of its two streams with a report, and stays until the remote launcher has read both.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace idistrun::control {

inline constexpr std::size_t report_limit = std::size_t{2} << 20;
// srun passes on whole lines, and cuts a longer line into pieces of this size.
inline constexpr std::size_t srun_line_limit = 1024;

struct NodeReport {
  enum class Kind : char {
    of_node = 'n',         // a message for the user
    of_job = 'j',          // a message that every node has, and that is shown once
    joined = 'm',          // the node has joined an elastic job. The code is its number of workers
    coordinates = 'c',     // the node has become the coordinator of an elastic job
    started = 's',         // the node's first generation has begun. The text is the job's id
    input_progress = 'i',  // the text is an InputProgress
    event = 'E',           // a line of the event log, from a node that does not share that file
    status_taken = 'q',    // see status.hpp
    status_part = 'p',     // of the answer
    status = 'a',          // its end. All of it is empty if the node has no workers
    tunnel = 't',          // the text is a TunnelPacket
    writing_state = 'w',   // again and again, for as long as that takes
    culprit = 'r',         // precedes the verdict. The code is the root cause's rank
    stream_end = 'e',      // under srun. On stdout, the text is the last line if that is unfinished
    lost_output = 'o',     // the text replaces the verdict if that is a success
    left = 'l',            // the node has left an elastic job, which may go on
    verdict = 'v',
    gave_up = 'g',  // before the job started, which it now never can
  };

  Kind kind = Kind::of_node;
  int node = 0;
  int code = 0;  // for the last four, an exit code
  std::string text;

  bool operator==(const NodeReport&) const = default;
};

// From random letters and digits. It starts with a control character, so that ordinary text is never held back.
std::string make_mark(std::string_view random);

// Whole lines.
std::string encode(const NodeReport& report, const std::string& mark);

// Takes a stream in arbitrary pieces.
class ReportFilter {
 public:
  explicit ReportFilter(std::string mark) : mark_(std::move(mark)) {}

  // Returns the bytes that belong to no report.
  std::string extract(std::string_view bytes, std::vector<NodeReport>& reports);

 private:
  void read_line(std::string_view line, std::vector<NodeReport>& reports);

  std::string mark_;
  std::string held_;
  std::map<int, std::string> unfinished_;  // by node
};

}  // namespace idistrun::control
