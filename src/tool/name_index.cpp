#include "tool/name_index.h"

#include <algorithm>

#include "tool/files/photo.h"
#include "tool/names.h"
#include "tool/scene_folder.h"

namespace onepass::tool {
namespace {

namespace fs = std::filesystem;

// Other programs may escape more of a name's bytes than `as_text` does.
fs::path path_of(std::string name) {
  std::ranges::replace(name, '\\', '/');
  return fs::path(as_ascii(name)).lexically_normal();
}

fs::path within_scene(const fs::path& path) {
  return path.has_parent_path() && reduction_of(*path.begin())
             ? path.lexically_relative(*path.begin())
             : path;
}

std::string stem_of(fs::path path) {
  return format_of_name(path) ? path.replace_extension() : path;
}

}  // namespace

void NameIndex::Paths::add(const fs::path& path, int64_t place) {
  whole_.emplace(path, place);
  stems_.emplace(stem_of(path), place);
}

std::optional<int64_t> NameIndex::Paths::find(const fs::path& path) const {
  const std::string stem = stem_of(path);
  for (const auto& [first, last] : {whole_.equal_range(path), whole_.equal_range(stem),
                                    stems_.equal_range(path), stems_.equal_range(stem)}) {
    if (first != last) {
      return std::next(first) == last ? std::optional(first->second) : std::nullopt;
    }
  }
  return std::nullopt;
}

void NameIndex::add(const std::string& name, int64_t place) {
  by_name_.emplace(name, place);
  const fs::path path = path_of(name);
  by_path_.add(path, place);
  by_path_in_scene_.add(within_scene(path), place);
}

std::optional<int64_t> NameIndex::find(const std::string& name) const {
  if (const auto same = by_name_.find(name); same != by_name_.end()) {
    return same->second;
  }
  const fs::path path = path_of(name);
  const auto place = by_path_.find(path);
  return place ? place : by_path_in_scene_.find(within_scene(path));
}

}  // namespace onepass::tool
