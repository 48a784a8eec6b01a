// An event file is a series of TFRecords, each an Event message. The few fields needed are encoded here, since
// TensorBoard's generated code would tie the library to one version of protobuf and LibTorch to another.
#include <unistd.h>

#include <atomic>
#include <bit>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <idist/context.hpp>
#include <idist/error.hpp>
#include <idist/training/tensorboard.hpp>

#include "runtime/base/bytes.hpp"
#include "runtime/supervision/warning.hpp"

namespace idist {
namespace {

// Field numbers, from TensorBoard's event.proto, summary.proto and tensor.proto.
enum Field {
  EventWallTime = 1,
  EventStep = 2,
  EventFileVersion = 3,
  EventSummary = 5,
  EventSessionLog = 7,
  SessionLogStatus = 1,
  SummaryValue = 1,
  ValueTag = 1,
  ValueSimple = 2,
  ValueTensor = 8,
  ValueMetadata = 9,
  MetadataPlugin = 1,
  PluginName = 1,
  TensorDtype = 1,
  TensorStrings = 8,
};
constexpr int session_start = 1;
constexpr int dtype_string = 7;

static_assert(std::endian::native == std::endian::little, "event files hold little-endian numbers");

std::string varint(std::uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string key(Field field, unsigned wire_type) { return varint((static_cast<unsigned>(field) << 3) | wire_type); }
std::string integer(Field field, std::int64_t value) { return key(field, 0) + varint(value); }
std::string real(Field field, double value) { return key(field, 1) + bytes_of(value); }
std::string real(Field field, float value) { return key(field, 5) + bytes_of(value); }
std::string bytes(Field field, std::string_view value) { return key(field, 2) + varint(value.size()).append(value); }

std::string summary(std::string_view tag, const std::string& fields) {
  return bytes(EventSummary, bytes(SummaryValue, bytes(ValueTag, tag) + fields));
}

// Appends TFRecord's masked CRC-32C.
std::string with_checksum(const std::string& data) {
  std::uint32_t crc = ~0U;
  for (const char byte : data) {
    crc ^= static_cast<unsigned char>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) != 0 ? 0x82F63B78U : 0);
  }
  return data + bytes_of<std::uint32_t>(std::rotr(~crc, 15) + 0xA282EAD8U);
}

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

TensorBoardLogger::TensorBoardLogger(const std::filesystem::path& directory, const TensorBoardOptions& options) {
  if (get_rank() != options.rank) return;
  static std::atomic<int> files_made = 0;
  // TensorBoard reads files in the order of their names. Microseconds keep it for a restart within one second.
  path_ = directory / ("events.out.tfevents." + std::to_string(seconds_now()) + "." + hostname() + "." +
                       std::to_string(getpid()) + "." + std::to_string(files_made++));
  std::error_code failure;
  std::filesystem::create_directories(directory, failure);
  file_.open(path_, std::ios::binary);
  if (!file_)
    throw Error("cannot create " + path_.string() + ": " + (failure ? failure.message() : std::strerror(errno)));

  write_event(0, bytes(EventFileVersion, "brain.Event:2"));
  if (options.purge_step)
    write_event(*options.purge_step, bytes(EventSessionLog, integer(SessionLogStatus, session_start)));
}

void TensorBoardLogger::add_scalar(std::string_view tag, double value, std::int64_t step) {
  write_event(step, summary(tag, real(ValueSimple, static_cast<float>(value))));
}

void TensorBoardLogger::add_text(std::string_view tag, std::string_view text, std::int64_t step) {
  const std::string tensor = bytes(ValueTensor, integer(TensorDtype, dtype_string) + bytes(TensorStrings, text));
  write_event(step, summary(tag, tensor + bytes(ValueMetadata, bytes(MetadataPlugin, bytes(PluginName, "text")))));
}

void TensorBoardLogger::write_event(std::int64_t step, const std::string& fields) {
  if (!file_.is_open()) return;
  const std::string event = real(EventWallTime, seconds_now()) + integer(EventStep, step) + fields;
  file_ << with_checksum(bytes_of<std::uint64_t>(event.size())) << with_checksum(event) << std::flush;
  if (file_) return;
  detail::warn("cannot write " + path_.string() + ": " + std::strerror(errno) + "; TensorBoard's log ends here");
  file_.close();
}

}  // namespace idist
