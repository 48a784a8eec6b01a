#include "rendezvous/services/tcpstore/request.hpp"

namespace idistrun::services {
namespace {

constexpr std::uint32_t magic = 0x3C85F7CE;

// Reads fields until the bytes run out, and from then on yields zeros and empty strings.
class Cursor {
 public:
  explicit Cursor(std::string_view bytes) : bytes_(bytes) {}

  bool starved() const { return position_ > bytes_.size(); }
  std::size_t position() const { return position_; }

  template <class Number>
  Number number() {
    const std::string_view bytes = take(sizeof(Number));
    return bytes.empty() ? 0 : idist::value_at<Number>(&bytes.front());
  }
  std::size_t count() { return bounded(key_count_limit, "a request for ", " keys"); }
  std::string key() { return std::string(take(bounded(key_limit, "a key of ", " bytes"))); }
  std::string value() { return std::string(take(bounded(value_limit, "a value of ", " bytes"))); }

 private:
  std::size_t bounded(std::size_t limit, const char* what, const char* unit) {
    const auto size = number<std::uint64_t>();
    if (size > limit) {
      throw BadRequest(what + std::to_string(size) + unit + ", where the limit is " + std::to_string(limit));
    }
    return size;
  }

  std::string_view take(std::size_t size) {
    if (starved()) return {};
    position_ += size;
    if (position_ > message_limit) throw BadRequest("a request above the limit of 256 MiB");
    return starved() ? std::string_view() : bytes_.substr(position_ - size, size);
  }

  std::string_view bytes_;
  std::size_t position_ = 0;
};

void read_entries(Cursor& in, StoreRequest& request, std::size_t count, int values_each) {
  for (std::size_t i = 0; i < count && !in.starved(); ++i) {
    request.keys.push_back(in.key());
    for (int v = 0; v < values_each; ++v) request.values.push_back(in.value());
  }
}

void read_fields(Cursor& in, StoreRequest& request) {
  switch (request.op) {
    case StoreOp::validate:
      if (in.number<std::uint32_t>() != magic && !in.starved()) throw BadRequest("a wrong validation number");
      return;
    case StoreOp::ping:
      request.number = in.number<std::uint32_t>();
      return;
    case StoreOp::get:
    case StoreOp::delete_key:
    case StoreOp::queue_pop:
    case StoreOp::queue_length:
      return read_entries(in, request, 1, 0);
    case StoreOp::set:
    case StoreOp::append:
    case StoreOp::queue_push:
      return read_entries(in, request, 1, 1);
    case StoreOp::compare_set:
      return read_entries(in, request, 1, 2);
    case StoreOp::add:
    case StoreOp::barrier:
      read_entries(in, request, 1, 0);
      request.number = in.number<std::int64_t>();
      return;
    case StoreOp::check:
    case StoreOp::wait:
    case StoreOp::multi_get:
      return read_entries(in, request, in.count(), 0);
    case StoreOp::multi_set:
      return read_entries(in, request, in.count(), 1);
    case StoreOp::count_keys:
    case StoreOp::cancel_wait:
    case StoreOp::list_keys:
      return;
  }
}

}  // namespace

void RequestParser::feed(std::string_view bytes) {
  buffer_.erase(0, consumed_);
  consumed_ = 0;
  buffer_ += bytes;
}

std::optional<StoreRequest> RequestParser::next() {
  const std::string_view bytes = std::string_view(buffer_).substr(consumed_);
  if (bytes.size() < needed_) return std::nullopt;
  if (protocol_ == Protocol::unknown) {
    if (bytes.size() < validation.size() && validation.starts_with(bytes)) return std::nullopt;
    protocol_ = bytes.starts_with(validation) ? Protocol::current : Protocol::torch_2_1;
  }

  // PyTorch 2.1 has no VALIDATE, so each of its opcodes is one lower.
  Cursor in(bytes);
  const int opcode = in.number<std::uint8_t>();
  const int op = validated() ? opcode : opcode + 1;
  if (op > static_cast<int>(validated() ? StoreOp::barrier : StoreOp::cancel_wait)) {
    throw BadRequest("the unknown opcode " + std::to_string(opcode));
  }
  StoreRequest request{.op = static_cast<StoreOp>(op)};
  read_fields(in, request);
  if (in.starved()) {
    needed_ = in.position();
    return std::nullopt;
  }
  needed_ = 1;
  consumed_ += in.position();
  if (consumed_ == buffer_.size()) {
    // An idle connection keeps no buffer, however large its last request was.
    std::string().swap(buffer_);
    consumed_ = 0;
  }
  return request;
}

}  // namespace idistrun::services
