// LLVM's own loaders keep a context or a session alive for each kernel, and do not report a refusal
// of executable memory. A kernel refers only to its own constants, which takes few relocations.
#include "cpu/jit/code.h"

#include <elf.h>
#include <sys/mman.h>

#include <stdexcept>
#include <system_error>
#include <vector>

#include "ir/ceil_div.h"

namespace elemwise::cpu::jit {
namespace {

template <class T>
T read(const std::string& object, size_t offset, size_t index = 0) {
  T item;
  object.copy(reinterpret_cast<char*>(&item), sizeof item, offset + index * sizeof item);
  return item;
}

void relocate(uint32_t type, char* place, intptr_t target) {
  const auto here = reinterpret_cast<intptr_t>(place);
  uint32_t word;
  std::memcpy(&word, place, sizeof word);
  const auto low_bits = [&](int scale) { word |= (target & 0xfff) >> scale << 10; };
  switch (type) {
    case R_X86_64_PC32:
      word = target - here;
      break;
    case R_AARCH64_ADR_PREL_PG_HI21: {
      const uint32_t pages = (target >> 12) - (here >> 12);
      word |= (pages & 3) << 29 | (pages >> 2 & 0x7ffff) << 5;
      break;
    }
    case R_AARCH64_ADD_ABS_LO12_NC:
    case R_AARCH64_LDST8_ABS_LO12_NC:
      low_bits(0);
      break;
    case R_AARCH64_LDST16_ABS_LO12_NC:
      low_bits(1);
      break;
    case R_AARCH64_LDST32_ABS_LO12_NC:
      low_bits(2);
      break;
    case R_AARCH64_LDST64_ABS_LO12_NC:
      low_bits(3);
      break;
    case R_AARCH64_LDST128_ABS_LO12_NC:
      low_bits(4);
      break;
    default:
      throw std::runtime_error("a kernel has a relocation of type " + std::to_string(type));
  }
  std::memcpy(place, &word, sizeof word);
}

[[noreturn]] void fail(const char* what) {
  throw std::system_error(errno, std::generic_category(), what);
}

}  // namespace

void Code::Unmap::operator()(char* pages) const { munmap(pages, bytes); }

Code::Code(const std::string& object) : pages_(nullptr, {0}) {
  const auto header = read<Elf64_Ehdr>(object, 0);
  std::vector<Elf64_Shdr> sections;
  size_t bytes = 0;
  for (int i = 0; i < header.e_shnum; ++i) {
    Elf64_Shdr& section = sections.emplace_back(read<Elf64_Shdr>(object, header.e_shoff, i));
    if (!(section.sh_flags & SHF_ALLOC)) continue;
    section.sh_addr = round_up(bytes, std::max<int64_t>(section.sh_addralign, 1));
    bytes = section.sh_addr + section.sh_size;
  }
  void* const mapped =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) fail("there is no memory for a kernel");
  char* const start = static_cast<char*>(mapped);
  pages_ = {start, {bytes}};

  for (const Elf64_Shdr& section : sections) {
    if (!(section.sh_flags & SHF_ALLOC)) continue;
    object.copy(start + section.sh_addr, section.sh_size, section.sh_offset);
    if (section.sh_flags & SHF_EXECINSTR)
      function_ = reinterpret_cast<KernelFunction>(start + section.sh_addr);
  }
  for (const Elf64_Shdr& section : sections) {
    for (size_t i = 0; section.sh_type == SHT_RELA && i < section.sh_size / sizeof(Elf64_Rela);
         ++i) {
      const auto entry = read<Elf64_Rela>(object, section.sh_offset, i);
      const auto symbol =
          read<Elf64_Sym>(object, sections[section.sh_link].sh_offset, ELF64_R_SYM(entry.r_info));
      if (symbol.st_shndx == SHN_UNDEF) throw std::runtime_error("a kernel calls a library");
      char* const target = start + sections.at(symbol.st_shndx).sh_addr + symbol.st_value;
      relocate(ELF64_R_TYPE(entry.r_info),
               start + sections[section.sh_info].sh_addr + entry.r_offset,
               reinterpret_cast<intptr_t>(target) + entry.r_addend);
    }
  }
  __builtin___clear_cache(start, start + bytes);
  if (mprotect(start, bytes, PROT_READ | PROT_EXEC) != 0) fail("executable memory is forbidden");
}

}  // namespace elemwise::cpu::jit
