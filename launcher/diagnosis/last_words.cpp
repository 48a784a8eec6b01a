#include "launcher/diagnosis/last_words.hpp"

#include <algorithm>
#include <array>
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
     "NCCL communicator was aborted", "shared memory lost rank", "shared memory timed out",
     "shared memory was given up"});
// A download or a database can say these too, so they count only beside the name of one of those libraries.
constexpr auto general_signs = std::to_array<std::string_view>(
    {"Connection reset by peer", "Connection closed", "Broken pipe", "Timed out waiting", "Socket closed", "Read error",
     "Failed to recv", "remote process exited"});
constexpr auto libraries = std::to_array<std::string_view>({"gloo", "Gloo", "NCCL", "c10d", "TCPStore"});

bool contains(std::string_view text, std::string_view part) { return text.find(part) != npos; }

bool has_any(std::string_view line, const auto& parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return contains(line, part); });
}

bool shows_communication(Span lines) {
  return std::ranges::any_of(lines, [](const std::string& line) {
    return has_any(line, communication_signs) || (has_any(line, general_signs) && has_any(line, libraries));
  });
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
    if (line.find_first_not_of(" \t^~") != npos && !line.starts_with("frame #")) lines.push_back(std::move(line));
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
  std::vector<Traceback> found;
  for (auto header = std::ranges::find_if(lines, is_header); header != lines.end();) {
    const auto next = std::find_if(header + 1, lines.end(), is_header);
    const auto error = std::find_if(header + 1, next, [](const std::string& line) { return !line.starts_with(' '); });
    found.push_back({{header + 1, error},
                     {error, std::find_if(error, next, is_link)},
                     header != lines.begin() && is_link(header[-1])});
    header = next;
  }
  return found;
}

std::string text_at(const nlohmann::json& object, const char* key) {
  const auto found = object.find(key);
  if (found == object.end()) return {};
  return found->is_string() ? found->get<std::string>() : found->is_number() ? found->dump() : "";
}

}  // namespace

LastWords read_output(std::string_view tail, bool ended_like_python) {
  const Lines lines = telling_lines(tail);
  const auto found = tracebacks(lines);
  const std::size_t after = found.empty() ? 0 : found.back().error.size();
  // PyTorch's excepthook puts the rank before each line.
  LastWords words{.is_uncaught = after > 0 && tail.substr(0, tail.rfind(traceback_header)).ends_with("]: ")};
  words.is_exception =
      words.is_uncaught || after == 1 || (ended_like_python && after > 0 && after <= longest_exception);
  if (!words.is_exception) {
    show(words.lines, last(lines, lines_shown));
    words.is_communication = shows_communication(last(lines, lines_judged));
    return words;
  }
  // In a chain the first exception is the cause. A later one is often only a barrier in `finally` that failed.
  auto origin = found.end() - 1;
  while (origin->chained && origin != found.begin()) --origin;
  show_frames(words.lines, origin->frames);
  show_abridged(words.lines, origin->error);
  if (origin != found.end() - 1) {
    words.lines.emplace_back("which led to:");
    show_abridged(words.lines, found.back().error);
  }
  words.is_communication = shows_communication(first(origin->error, lines_judged));
  return words;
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
    words = {.is_exception = true, .is_communication = shows_communication(first(lines, lines_judged))};
    show(words.lines, first(lines, 2 * lines_shown));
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
