#include "launcher/process/imports.hpp"

#include <elf.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

namespace idistrun::process {
namespace {

constexpr std::size_t name_table_limit = std::size_t{16} << 20;

bool read_at(std::ifstream& file, std::uint64_t offset, void* into, std::size_t size) {
  return file.seekg(static_cast<std::streamoff>(offset))
      .read(static_cast<char*>(into), static_cast<std::streamsize>(size))
      .good();
}

}  // namespace

std::vector<std::string> imported_names(const std::string& path) {
  if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) return {};
  std::ifstream file(path, std::ios::binary);
  Elf64_Ehdr header{};
  if (!read_at(file, 0, &header, sizeof header) || std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 ||
      header.e_ident[EI_CLASS] != ELFCLASS64) {
    return {};
  }
  Elf64_Shdr section{};
  const auto read_section = [&](std::uint64_t index) {
    return read_at(file, header.e_shoff + index * sizeof section, &section, sizeof section);
  };
  for (unsigned index = 0; index < header.e_shnum && section.sh_type != SHT_DYNAMIC && read_section(index);) ++index;
  if (section.sh_type != SHT_DYNAMIC || !read_section(section.sh_link) || section.sh_size > name_table_limit) return {};

  std::string table(section.sh_size, '\0');
  if (!read_at(file, section.sh_offset, table.data(), table.size())) return {};
  std::vector<std::string> names;
  std::istringstream entries(table);
  for (std::string name; std::getline(entries, name, '\0');) names.push_back(name);
  return names;
}

}  // namespace idistrun::process
