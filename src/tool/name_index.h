// Finding a photo's name among others.
#pragma once

#include <cstdint>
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

  // The same name, or else the only one that differs just in its extension or its kind of slash:
  // a render or a converted copy stands for its photo.
  [[nodiscard]] std::optional<int64_t> find(const std::string& name) const;

 private:
  void add(const std::string& name, int64_t place);

  std::map<std::string, int64_t> by_name_;
  std::multimap<std::string, int64_t> by_stem_;
};

}  // namespace onepass::tool
