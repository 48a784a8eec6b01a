#include "launcher/diagnosis/last_words.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>
#include <span>

#include "rendezvous/protocol/json.hpp"

namespace idistrun::diagnosis {
namespace {

using Lines = std::vector<std::string>;
using Span = std::span<const std::string>;
constexpr auto npos = std::string_view::npos;

constexpr std::size_t lines_shown = 10;
constexpr std::size_t width_shown = 500;
constexpr std::size_t longest_exception = 100;
constexpr std::size_t lines_judged = 4;

constexpr std::string_view traceback_header = "Traceback (most recent call last):";
constexpr auto chain_links = std::to_array<std::string_view>(
    {"During handling of the above exception", "The above exception was the direct cause"});

// What Gloo, NCCL, the shm backend and the store's client say when the other side has gone or does not answer.
constexpr auto communication_signs = std::to_array<std::string_view>(
    {"Connection closed by peer", "connectFullMesh failed", "gloo::IoException", "timeout caused pair closure",
     "DistNetworkError", "DistStoreError", "ncclRemoteError", "Watchdog caught collective operation timeout",
     "NCCL communicator was aborted", "shm lost rank", "shm timed out", "shm was given up", "Aborting process on rank",
     "failed to pass monitoredBarrier"});
// A download or a database can say these too, so they count only beside the name of one of those libraries.
constexpr auto general_signs = std::to_array<std::string_view>(
    {"Connection reset by peer", "Connection closed", "Broken pipe", "Timed out waiting", "Socket closed", "Read error",
     "Failed to recv", "remote process exited", "peration timed out", "wait timeout", "timed out in blocking wait"});
// What Open MPI says before it aborts a rank whose peer has gone.
constexpr auto mpi_signs = std::to_array<std::string_view>(
    {"An error occurred in Socket closed", "peer process has unexpectedly disconnected", "MPI_ERR_PROC_FAILED"});
constexpr auto libraries = std::to_array<std::string_view>({"gloo", "Gloo", "NCCL", "c10d", "TCPStore"});
constexpr auto timeout_signs = std::to_array<std::string_view>(
    {"imed out", "operation timeout", "timeout caused", "wait timeout", "failed to pass monitoredBarrier"});

constexpr std::string_view crash_header = "Fatal Python error: ";
constexpr auto crash_kinds =
    std::to_array<std::string_view>({"Segmentation fault", "Aborted", "Bus error", "Floating", "Illegal instruction"});

bool contains(std::string_view text, std::string_view part) { return text.find(part) != npos; }

bool has_any(std::string_view line, const auto& parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return contains(line, part); });
}

void judge(LastWords& words, Span lines) {
  for (const std::string& line : lines) {
    words.is_communication |=
        has_any(line, communication_signs) || (has_any(line, general_signs) && has_any(line, libraries));
    words.timed_out |= has_any(line, timeout_signs);
  }
}

// Where faulthandler's dump begins.
std::size_t crash_in(std::string_view text) {
  const std::size_t start = text.rfind(crash_header);
  const auto is_next = [&](std::string_view kind) {
    return text.substr(start + crash_header.size()).starts_with(kind);
  };
  return start != npos && std::ranges::any_of(crash_kinds, is_next) ? start : npos;
}

// As it would look on a terminal, without colours, and without the "[rank3]: " that PyTorch puts before tracebacks.
std::string as_seen(std::string_view line) {
  line = line.substr(0, line.find_last_not_of(" \r") + 1);
  line.remove_prefix(line.rfind('\r') + 1);
  std::string text;
  for (auto escape = line.find("\x1b["); escape != npos; escape = line.find("\x1b[")) {
    text += line.substr(0, escape);
    line.remove_prefix(std::min(line.find_first_not_of("0123456789;?", escape + 2), line.size() - 1) + 1);
  }
  text += line;
  if (const auto end = text.find_first_not_of("0123456789", 5);
      text.starts_with("[rank") && end != npos && text.compare(end, 2, "]:") == 0) {
    text.erase(0, end + 3);
  }
  return text;
}

Lines telling_lines(std::string_view text) {
  Lines lines;
  while (!text.empty()) {
    const std::string_view raw = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(raw.size() + 1, text.size()));
    std::string line = as_seen(raw);
    // LibTorch follows an error with dozens of its own frames.
    const bool is_native_frame = line.starts_with("frame #") || line.starts_with("Exception raised from ");
    if (line.find_first_not_of(" \t^~") != npos && !is_native_frame) lines.push_back(std::move(line));
  }
  return lines;
}

Span last(Span lines, std::size_t count) { return lines.last(std::min(count, lines.size())); }
Span first(Span lines, std::size_t count) { return lines.first(std::min(count, lines.size())); }

void show(Lines& shown, Span lines) {
  for (const std::string& line : lines) {
    shown.push_back(line.size() > width_shown ? line.substr(0, width_shown) + "..." : line);
  }
}

// With its first and last lines at least.
void show_abridged(Lines& shown, Span lines) {
  if (lines.size() <= lines_shown) return show(shown, lines);
  show(shown, first(lines, lines_judged));
  shown.emplace_back("...");
  show(shown, last(lines, lines_judged));
}

// The innermost frame of the user's own code, and the innermost of all.
void show_frames(Lines& shown, Span frames) {
  std::vector<Span> calls;
  const auto is_call = [](const std::string& line) { return line.starts_with("  File "); };
  for (auto call = std::ranges::find_if(frames, is_call); call != frames.end();) {
    const auto next = std::find_if(call + 1, frames.end(), is_call);
    calls.push_back(first({call, next}, 2));
    call = next;
  }
  const auto own =
      std::find_if(calls.rbegin(), calls.rend(), [](Span call) { return !contains(call.front(), "/lib/python"); });
  if (own != calls.rend() && own != calls.rbegin()) show(shown, *own);
  if (!calls.empty()) show(shown, calls.back());
}

struct Traceback {
  Span frames;
  Span error;            // with whatever was printed after it
  bool chained = false;  // to the one before
};

std::vector<Traceback> tracebacks(Span lines) {
  const auto is_header = [](const std::string& line) { return line.ends_with(traceback_header); };
  const auto is_link = [](const std::string& line) { return has_any(line, chain_links); };
  // From __del__ or atexit.
  const auto is_noise = [](const std::string& line) { return line.starts_with("Exception ignored "); };
  std::vector<Traceback> found;
  for (auto header = std::ranges::find_if(lines, is_header); header != lines.end();) {
    const auto next = std::find_if(header + 1, lines.end(), is_header);
    const auto error = std::find_if(header + 1, next, [](const std::string& line) { return !line.starts_with(' '); });
    const auto ends_error = [&](const std::string& line) { return is_link(line) || is_noise(line); };
    if (header == lines.begin() || !is_noise(header[-1])) {
      found.push_back({{header + 1, error},
                       {error, std::find_if(error, next, ends_error)},
                       header != lines.begin() && is_link(header[-1])});
    }
    header = next;
  }
  return found;
}

// In a chain the first exception is the cause. A later one is often only a barrier in `finally` that failed.
void show_chain(LastWords& words, const Traceback& origin, Span last_error) {
  show_frames(words.lines, origin.frames);
  show_abridged(words.lines, origin.error);
  if (!last_error.empty()) {
    words.lines.emplace_back("which led to:");
    show_abridged(words.lines, last_error);
  }
  // A SyntaxError begins with its place.
  const auto headline = std::ranges::find_if(origin.error, [](const std::string& line) { return line[0] != ' '; });
  if (headline != origin.error.end()) words.headline = headline->substr(0, width_shown);
  judge(words, first(origin.error, lines_judged));
}

std::string text_at(const nlohmann::json& object, const char* key) {
  const auto found = object.find(key);
  if (found == object.end()) return {};
  return found->is_string() ? found->get<std::string>() : found->is_number() ? found->dump() : "";
}

}  // namespace

LastWords read_output(std::string_view tail, bool ended_like_python) {
  tail = tail.substr(0, crash_in(tail));
  const Lines lines = telling_lines(tail);
  const auto found = tracebacks(lines);
  const std::size_t after = found.empty() ? 0 : found.back().error.size();
  // PyTorch's excepthook puts the rank before each line.
  LastWords words{.is_uncaught = after > 0 && tail.substr(0, tail.rfind(traceback_header)).ends_with("]: ")};
  words.is_exception =
      words.is_uncaught || after == 1 || (ended_like_python && after > 0 && after <= longest_exception);
  if (const auto abort = words.is_exception ? std::nullopt : read_jax_abort(lines)) {
    words = {.is_communication = true, .timed_out = abort->timed_out, .stray = abort->stray};
    show(words.lines, first(abort->lines, lines_shown));
    return words;
  }
  if (!words.is_exception) {
    show(words.lines, last(lines, lines_shown));
    // All of an uncaught C++ exception counts, since NCCL's have many lines.
    const auto thrown =
        std::ranges::find_if(lines, [](const std::string& line) { return line.starts_with("terminate called"); });
    judge(words, last(lines, std::max<std::size_t>(lines_judged, lines.end() - thrown)));
    return words;
  }
  auto origin = found.end() - 1;
  while (origin->chained && origin != found.begin()) --origin;
  show_chain(words, *origin, origin == found.end() - 1 ? Span() : found.back().error);
  return words;
}

LastWords read_exception(const UncaughtException& exception) {
  Lines frames;
  for (const auto& [function, file, line, source] : exception.origin.frames) {
    frames.push_back(fmt::format("  File \"{}\", line {}, in {}", file, line, function));
    if (!source.empty()) frames.push_back("    " + source);
  }
  LastWords words{.is_exception = true, .is_uncaught = true, .is_communication = exception.was_waiting};
  // An error out of the backward pass does not show whether that was waiting, so its text counts too.
  const Lines last_error = telling_lines(exception.last ? exception.last->text : "");
  show_chain(words, {frames, telling_lines(exception.origin.text)}, last_error);
  if (words.is_communication) return words;
  words.is_communication = exception.ended_waiting;
  judge(words, first(last_error, lines_judged));
  words.has_own_origin = words.is_communication;
  return words;
}

bool has_lost_mpi_peer(std::string_view tail) { return has_any(tail, mpi_signs); }

Lines read_crash(std::string_view text) {
  const std::size_t start = crash_in(text);
  if (start == npos) return {};
  // The signal may have come to a thread that runs no Python. The main thread is then shown, which is listed last.
  Lines frames;
  bool is_current = false;
  for (const std::string& line : telling_lines(text.substr(start))) {
    if (line.starts_with("  File ") && !line.starts_with("  File \"<idistrun>\"")) frames.push_back(line);
    if (!contains(line, "(most recent call first)")) continue;
    if (is_current && !frames.empty()) break;
    frames.clear();
    is_current = line.starts_with("Current thread");
  }
  if (frames.empty()) return {};
  Lines shown{"its Python stack, innermost first:"};
  show(shown, first(frames, lines_shown));
  if (frames.size() <= lines_shown) return shown;
  shown.emplace_back("  ...");
  const auto own = std::find_if(frames.begin() + lines_shown, frames.end(),
                                [](const std::string& line) { return !contains(line, "/lib/python"); });
  if (own != frames.end()) show(shown, {own, 1});
  return shown;
}

std::vector<int> ranks_named_in(const LastWords& words) {
  constexpr std::string_view ending = "ank ";
  constexpr int highest = 1 << 24;
  std::vector<int> ranks;
  const auto read = [&](std::string_view line, std::size_t at) {
    int rank = -1;
    std::from_chars(line.data() + at + ending.size(), line.data() + line.size(), rank);
    const bool is_rank = (line[at - 1] == 'r' || line[at - 1] == 'R') && rank >= 0 && rank < highest;
    if (is_rank && std::ranges::count(ranks, rank) == 0) ranks.push_back(rank);
  };
  if (words.headline.empty()) return ranks;
  for (auto at = words.headline.find(ending, 1); at != npos; at = words.headline.find(ending, at + 1))
    read(words.headline, at);
  for (const std::string& line : words.lines) {
    if (const auto at = line.find(ending, 1); at != npos && at == line.find_first_not_of(' ') + 1) read(line, at);
  }
  return ranks;
}

std::optional<ErrorRecord> parse_record(std::string_view text) {
  const auto file = nlohmann::json::parse(text, nullptr, false);
  if (!file.is_object() || !file.contains("message")) return std::nullopt;
  const auto& message = file["message"];
  ErrorRecord record{.message = text_at(file, "message"), .timestamp = text_at(file, "timestamp")};
  if (message.is_object()) record.message = text_at(message, "message");
  if (const auto extra = message.find("extraInfo"); extra != message.end()) {
    record.callstack = text_at(*extra, "py_callstack");
    record.timestamp = text_at(*extra, "timestamp");
  }
  if (const auto ours = file.find("idist"); ours != file.end() && ours->contains("communication")) {
    record.is_communication = ours->at("communication") == true;
  }
  if (record.message.empty()) return std::nullopt;
  record.message.resize(std::min(record.message.size(), record_text_limit));
  record.callstack.erase(0, record.callstack.size() - std::min(record.callstack.size(), record_text_limit));
  record.timestamp.resize(std::min<std::size_t>(record.timestamp.size(), 64));
  return record;
}

LastWords read_record(const ErrorRecord& record) {
  LastWords words = read_output(record.callstack, true);
  if (!words.is_exception) {
    const Lines lines = telling_lines(record.message);
    words = {.is_exception = true};
    judge(words, first(lines, lines_judged));
    show(words.lines, first(lines, 2 * lines_shown));
    if (!words.lines.empty()) words.headline = words.lines.front();
  }
  words.is_uncaught = true;
  words.is_communication = record.is_communication.value_or(words.is_communication);
  return words;
}

std::string error_file_of(const membership::Finish& result) {
  if (!result.record) return {};
  const nlohmann::json extra{{"py_callstack", result.record->callstack}, {"timestamp", result.record->timestamp}};
  const int code = result.reason.signal != 0 ? -result.reason.signal : result.reason.exit_code;
  return membership::wire::json_text(
      {{"message", {{"message", result.record->message}, {"extraInfo", extra}, {"errorCode", code}}}});
}

}  // namespace idistrun::diagnosis
