// Photos' names: as text, in messages, and finding one among others.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace onepass::tool {

// A file's name as JSON can hold it: where it is not UTF-8, bytes past ASCII become %XX.
std::string as_text(const std::string& name);

// Control characters become %XX, so that text stays on its line and cannot drive a terminal.
std::string without_controls(const std::string& text);

// "1 photo", "2 photos".
std::string counted(int64_t count, const std::string& noun);

// The first few, and how many more.
std::string listed(const std::vector<std::string>& names);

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
