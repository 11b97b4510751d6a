#include "support/elf.h"

#include <elf.h>

#include <cstring>

#include "support/files.h"
#include "support/format.h"

namespace graphopt::elf {
namespace {

std::string_view stretch(std::string_view image, uint64_t start, uint64_t size) {
  if (start > image.size() || size > image.size() - start) fail("the library is truncated");
  return image.substr(start, size);
}

template <class T>
T load(std::string_view image, uint64_t at) {
  T value;
  stretch(image, at, sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

std::string_view string_at(std::string_view table, uint64_t at) {
  const std::string_view rest = table.substr(std::min<uint64_t>(at, table.size()));
  return rest.substr(0, rest.find('\0'));
}

// Gives each entry of the dynamic section, its place, and the string that it would refer to.
template <class Visitor>
void for_each_entry(std::string_view image, const Visitor& visitor) {
  const auto entries = section(image, ".dynamic");
  const auto strings = section(image, ".dynstr");
  for (size_t at = 0; entries && strings && at + sizeof(Elf64_Dyn) <= entries->size();
       at += sizeof(Elf64_Dyn)) {
    const auto entry = load<Elf64_Dyn>(*entries, at);
    visitor(entry, entries->data() + at - image.data(), string_at(*strings, entry.d_un.d_val));
  }
}

}  // namespace

std::optional<std::string_view> section(std::string_view image, std::string_view name) {
  const auto file = load<Elf64_Ehdr>(image, 0);
  if (!image.starts_with(kElfMagic) || file.e_ident[EI_CLASS] != ELFCLASS64)
    fail("it is not a 64-bit library");
  const auto header = [&](size_t index) {
    return load<Elf64_Shdr>(image, file.e_shoff + index * sizeof(Elf64_Shdr));
  };
  const auto contents = [&](const Elf64_Shdr& of) {
    return stretch(image, of.sh_offset, of.sh_size);
  };
  const std::string_view names = contents(header(file.e_shstrndx));
  for (size_t index = 0; index < file.e_shnum; ++index) {
    if (string_at(names, header(index).sh_name) == name) return contents(header(index));
  }
  return std::nullopt;
}

std::vector<std::string> needed_libraries(std::string_view image) {
  std::vector<std::string> names;
  for_each_entry(image, [&](const Elf64_Dyn& entry, size_t /*place*/, std::string_view text) {
    if (entry.d_tag == DT_NEEDED) names.emplace_back(text);
  });
  return names;
}

std::string soname(std::string_view image) {
  std::string name;
  for_each_entry(image, [&](const Elf64_Dyn& entry, size_t /*place*/, std::string_view text) {
    if (entry.d_tag == DT_SONAME) name = text;
  });
  return name;
}

bool is_named_as_shared(const std::filesystem::path& file) {
  return file.extension() == ".so" || file.filename().string().find(".so.") != std::string::npos;
}

void set_search_path(std::string& image, std::string_view path) {
  for_each_entry(image, [&](Elf64_Dyn entry, size_t place, std::string_view old) {
    if ((entry.d_tag != DT_RUNPATH && entry.d_tag != DT_RPATH) || old.size() < path.size()) return;
    // The old folders' names are erased. What follows the last slash stays, since the linker may
    // have let a symbol's name share it.
    char* text = image.data() + (old.data() - image.data());
    std::memset(text, 0, old.rfind('/') + 1);
    std::memcpy(text, path.data(), path.size());
    text[path.size()] = '\0';
    entry.d_tag = DT_RPATH;  // Unlike DT_RUNPATH, it holds for the libraries that this one loads.
    std::memcpy(image.data() + place, &entry, sizeof entry);
  });
}

}  // namespace graphopt::elf
