#include "runtime/training/weights/zip_directory.hpp"

#include "runtime/training/weights/mapped_file.hpp"

namespace idist::detail {
namespace {

// In a field of four bytes, this says that the value is in one of eight elsewhere.
constexpr std::uint64_t in_zip64 = 0xffffffff;

// Returns a reader of what follows the signature.
ByteReader open_at(std::string_view archive, std::uint64_t offset, std::string_view signature) {
  ByteReader reader(archive, offset);
  if (reader.take(signature.size()) != signature) throw Damaged("its ZIP directory points to the wrong place");
  return reader;
}

void read_large_values(ByteReader extras, std::initializer_list<std::uint64_t*> values) {
  while (extras.rest().size() >= 4) {
    const bool is_zip64 = extras.number(2) == 1;
    ByteReader field(extras.take(extras.number(2)));
    for (std::uint64_t* value : values) {
      if (is_zip64 && *value == in_zip64) *value = field.number(8);
    }
  }
}

}  // namespace

ZipDirectory::ZipDirectory(std::string_view archive) {
  constexpr std::size_t end_bytes = 22, locator_bytes = 20, longest_comment = 0xffff;
  const std::size_t searched_from = archive.size() - std::min(archive.size(), end_bytes + longest_comment);
  const std::size_t found = archive.substr(searched_from).rfind("PK\5\6");
  if (found == std::string_view::npos) throw Damaged("it lacks the end of its ZIP archive");
  const std::size_t end_offset = searched_from + found;
  ByteReader end(archive, end_offset + 10);
  std::uint64_t count = end.number(2);
  end.take(4);
  std::uint64_t offset = end.number(4);
  end.take(end.number(2));  // the comment
  if (!end.rest().empty()) throw Damaged("it goes on after the end of its ZIP archive");
  if (end_offset >= locator_bytes && archive.substr(end_offset - locator_bytes).starts_with("PK\6\7")) {
    ByteReader large = open_at(archive, ByteReader(archive, end_offset - 12).number(8), "PK\6\6");
    large.take(28);
    count = large.number(8);
    large.take(8);
    offset = large.number(8);
  }

  for (; count > 0; --count) {
    ByteReader entry = open_at(archive, offset, "PK\1\2");
    entry.take(6);
    const bool is_compressed = entry.number(2) != 0;
    entry.take(4);
    const auto crc = static_cast<std::uint32_t>(entry.number(4));
    std::uint64_t size = entry.number(4), plain_size = entry.number(4);
    const std::uint64_t name_bytes = entry.number(2), extra_bytes = entry.number(2), comment_bytes = entry.number(2);
    entry.take(8);
    std::uint64_t start = entry.number(4);
    const std::string_view name = entry.take(name_bytes);
    read_large_values(ByteReader(entry.take(extra_bytes)), {&plain_size, &size, &start});
    entry.take(comment_bytes);
    offset = archive.size() - entry.rest().size();

    ByteReader local = open_at(archive, start, "PK\3\4");
    local.take(22);
    const std::uint64_t local_name_bytes = local.number(2);
    local.take(local_name_bytes + local.number(2));
    records[std::string(name.substr(name.find('/') + 1))] = {local.take(size), crc, is_compressed};
  }
}

std::string_view ZipDirectory::at(const std::string& name) const {
  const auto found = records.find(name);
  if (found == records.end()) throw Damaged("it lacks the record " + name);
  if (found->second.is_compressed) {
    throw CheckpointError("it has been compressed, which torch.save does not do; load it in Python, and save it again");
  }
  return found->second.bytes;
}

}  // namespace idist::detail
