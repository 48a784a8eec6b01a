#include "launcher/inspect/symbols.hpp"

#include <cxxabi.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <memory>
#include <sstream>

#include "launcher/diagnosis/stacks.hpp"
#include "launcher/inspect/source_lines.hpp"
#include "launcher/process/elf.hpp"

namespace idistrun::inspect {
namespace {

using diagnosis::StackFrame;

constexpr std::size_t symbol_name_limit = 4096;
constexpr std::size_t longest_name_shown = 200;
// Less than LocalRanks waits for names, so that slow lines never cost those.
constexpr std::chrono::milliseconds source_line_wait{1200};

struct Mapping {
  std::uint64_t begin = 0, end = 0, position = 0;
  std::string file;
};

std::vector<Mapping> code_mappings(const std::string& process) {
  std::vector<Mapping> mappings;
  std::ifstream maps(process + "/maps");
  for (std::string line; std::getline(maps, line);) {
    std::istringstream fields(line);
    Mapping mapping;
    char dash = 0;
    std::string rights, skipped;
    fields >> std::hex >> mapping.begin >> dash >> mapping.end >> rights >> mapping.position >> skipped >> skipped;
    std::getline(fields >> std::ws, mapping.file);
    if (rights.find('x') != std::string::npos) mappings.push_back(std::move(mapping));
  }
  return mappings;
}

std::string demangled_name(std::ifstream& file, std::uint64_t position) {
  std::string name(symbol_name_limit, '\0');
  file.seekg(static_cast<std::streamoff>(position));
  file.get(name.data(), symbol_name_limit, '\0');
  name.resize(name.find('\0'));
  if (!name.starts_with("_Z")) return name;
  const std::unique_ptr<char, void (*)(void*)> plain(abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr),
                                                     std::free);
  return plain ? plain.get() : name;
}

StackFrame look_up(const std::string& path, std::uint64_t position) {
  StackFrame frame{.offset = position};
  std::ifstream file(path, std::ios::binary);
  const auto header = process::read_elf_header(file);
  if (!header) return frame;
  for (const Elf64_Phdr& segment : process::read_table<Elf64_Phdr>(file, header->e_phoff, header->e_phnum)) {
    if (segment.p_type == PT_LOAD && position - segment.p_offset < segment.p_filesz) {
      frame.offset = position - segment.p_offset + segment.p_vaddr;
    }
  }
  const auto sections = process::read_table<Elf64_Shdr>(file, header->e_shoff, header->e_shnum);
  for (const Elf64_Shdr& section : sections) {
    if ((section.sh_type != SHT_SYMTAB && section.sh_type != SHT_DYNSYM) || section.sh_link >= sections.size())
      continue;
    for (const Elf64_Sym& entry :
         process::read_table<Elf64_Sym>(file, section.sh_offset, section.sh_size / sizeof(Elf64_Sym))) {
      if (ELF64_ST_TYPE(entry.st_info) != STT_FUNC || frame.offset - entry.st_value >= entry.st_size) continue;
      const std::string name = demangled_name(file, sections[section.sh_link].sh_offset + entry.st_name);
      frame.function = diagnosis::bare_name(name).substr(0, longest_name_shown);
      return frame;
    }
  }
  return frame;
}

// The process may see another root, or a rebuild may have replaced its program. If not, the plain path lets addr2line
// find a separate file of debug information.
std::string path_to_read(const std::string& process, const std::string& file) {
  std::error_code ignored;
  const bool is_program = file == std::filesystem::read_symlink(process + "/exe", ignored);
  const std::string theirs = process + (is_program ? "/exe" : "/root" + file);
  return std::filesystem::equivalent(theirs, file, ignored) ? file : theirs;
}

}  // namespace

NamedStacks name_stacks(const std::vector<NativeStack>& stacks) {
  const auto deadline = std::chrono::steady_clock::now() + source_line_wait;
  struct Code {
    std::string path;
    StackFrame frame;
  };
  std::map<std::pair<std::string, std::uint64_t>, Code> known;  // by file and position in it
  std::map<std::string, std::set<std::uint64_t>> own_offsets;   // by path
  std::vector<std::pair<int, const Code*>> calls;
  for (const auto& [local_rank, pid, addresses] : stacks) {
    const std::string process = "/proc/" + std::to_string(pid);
    const std::vector<Mapping> mappings = code_mappings(process);
    for (std::size_t i = 0; i < addresses.size(); ++i) {
      // A return address may belong to the next line already, or the next function.
      const std::uint64_t address = addresses[i] - (i == 0 ? 0 : 1);
      const auto mapping = std::ranges::find_if(
          mappings, [&](const Mapping& each) { return each.begin <= address && address < each.end; });
      if (mapping == mappings.end()) continue;
      const std::uint64_t position = address - mapping->begin + mapping->position;
      const auto [entry, is_new] = known.try_emplace({mapping->file, position});
      Code& code = entry->second;
      calls.emplace_back(local_rank, &code);
      if (!is_new) continue;
      code.path = path_to_read(process, mapping->file);
      code.frame = look_up(code.path, position);
      code.frame.file = mapping->file;
      // A debug build of LibTorch has gigabytes to read.
      if (!diagnosis::is_library_file(mapping->file)) own_offsets[code.path].insert(code.frame.offset);
    }
  }
  auto lines = find_source_lines(own_offsets, deadline);
  NamedStacks named;
  for (const auto& [local_rank, code] : calls)
    diagnosis::add_native_frame(code->frame, lines[code->path][code->frame.offset], named[local_rank]);
  return named;
}

}  // namespace idistrun::inspect
