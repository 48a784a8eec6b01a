#include "launcher/process/elf.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <filesystem>
#include <sstream>

namespace idistrun::process {

std::optional<Elf64_Ehdr> read_elf_header(std::ifstream& file) {
  const auto header = read_table<Elf64_Ehdr>(file, 0, 1);
  const bool is_known = !header.empty() && std::memcmp(header[0].e_ident, ELFMAG, SELFMAG) == 0 &&
                        header[0].e_ident[EI_CLASS] == ELFCLASS64;
  return is_known ? std::optional(header[0]) : std::nullopt;
}

std::vector<std::string> imported_names(const std::string& path) {
  constexpr std::size_t name_table_limit = std::size_t{16} << 20;
  if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) return {};
  std::ifstream file(path, std::ios::binary);
  const auto header = read_elf_header(file);
  if (!header) return {};
  const auto sections = read_table<Elf64_Shdr>(file, header->e_shoff, header->e_shnum);
  const auto dynamic = std::ranges::find(sections, Elf64_Word{SHT_DYNAMIC}, &Elf64_Shdr::sh_type);
  if (dynamic == sections.end() || dynamic->sh_link >= sections.size()) return {};
  const Elf64_Shdr& strings = sections[dynamic->sh_link];
  if (strings.sh_size > name_table_limit) return {};

  const auto table = read_table<char>(file, strings.sh_offset, strings.sh_size);
  std::vector<std::string> names;
  std::istringstream entries(std::string(table.begin(), table.end()));
  for (std::string name; std::getline(entries, name, '\0');) names.push_back(name);
  return names;
}

bool has_debug_information(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  const auto header = read_elf_header(file);
  if (!header) return false;
  const auto sections = read_table<Elf64_Shdr>(file, header->e_shoff, header->e_shnum);
  if (header->e_shstrndx >= sections.size()) return false;
  const Elf64_Shdr& strings = sections[header->e_shstrndx];
  const auto table = read_table<char>(file, strings.sh_offset, strings.sh_size);
  const std::string_view names(table.data(), table.size());
  return std::ranges::any_of(std::array{".debug_line", ".zdebug_line", ".gnu_debuglink"},
                             [&](const char* name) { return names.find(name) != std::string_view::npos; });
}

}  // namespace idistrun::process
