#include "tool/name_index.h"

#include <algorithm>
#include <filesystem>

#include "tool/files/photo.h"

namespace onepass::tool {
namespace {

std::string stem_of(std::string name) {
  std::ranges::replace(name, '\\', '/');
  std::filesystem::path path = std::filesystem::path(name).lexically_normal();
  return format_of_name(path) ? path.replace_extension() : path;
}

}  // namespace

void NameIndex::add(const std::string& name, int64_t place) {
  by_name_.emplace(name, place);
  by_stem_.emplace(stem_of(name), place);
}

std::optional<int64_t> NameIndex::find(const std::string& name) const {
  if (const auto same = by_name_.find(name); same != by_name_.end()) {
    return same->second;
  }
  const auto [first, last] = by_stem_.equal_range(stem_of(name));
  return std::distance(first, last) == 1 ? std::optional(first->second) : std::nullopt;
}

}  // namespace onepass::tool
