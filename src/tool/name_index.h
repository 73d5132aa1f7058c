// Finding a photo's name among others.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace onepass::tool {

class NameIndex {
 public:
  // Of anything with a `name`.
  template <typename Named>
  explicit NameIndex(const std::vector<Named>& items) {
    for (int64_t place = 0; place < std::ssize(items); ++place) {
      add(items[place].name, place);
    }
  }

  // The same name, or else the only one that differs just in its kind of slash, in its extension
  // (a.exr and a.jpg.exr stand for a.jpg), or in a scene's images/ or images_4/ before it.
  [[nodiscard]] std::optional<int64_t> find(const std::string& name) const;

 private:
  class Paths {
   public:
    void add(const std::filesystem::path& path, int64_t place);
    [[nodiscard]] std::optional<int64_t> find(const std::filesystem::path& path) const;

   private:
    std::multimap<std::string, int64_t> whole_, stems_;
  };

  void add(const std::string& name, int64_t place);

  std::map<std::string, int64_t> by_name_;
  Paths by_path_, by_path_in_scene_;
};

}  // namespace onepass::tool
