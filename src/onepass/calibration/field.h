// Reads a JSON value, with errors that name the field.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "onepass/calibration/error.h"
#include "onepass/calibration/json.h"

namespace onepass::calibration {

// A value and the way to it, such as images["a.jpg"].color[3].
class Field {
 public:
  explicit Field(const Json& value, std::string path = "")
      : value_(&value), path_(std::move(path)) {}

  [[nodiscard]] bool has(std::string_view name) const;
  [[nodiscard]] Field operator[](std::string_view name) const;
  // A misspelt field must not pass for an absent one.
  void has_only(std::initializer_list<std::string_view> names) const;
  // For an object whose names are the user's.
  [[nodiscard]] std::vector<std::pair<std::string, Field>> entries() const;
  [[nodiscard]] std::vector<Field> items() const;
  [[nodiscard]] std::vector<Field> items(size_t count) const;
  [[nodiscard]] const std::string& text() const;
  void has_text(std::string_view wanted) const;
  [[nodiscard]] double number() const;
  [[nodiscard]] int64_t whole_number(int64_t least, int64_t most) const;

  void read(float& target) const;

  template <typename Item, size_t kCount>
  void read(std::array<Item, kCount>& target) const {
    const std::vector<Field> list = items(kCount);
    for (size_t index = 0; index < kCount; ++index) {
      list[index].read(target[index]);
    }
  }

  [[nodiscard]] std::string label() const { return path_.empty() ? "the file" : path_; }

 private:
  void expect(bool is_right_kind, const char* wanted) const;
  [[nodiscard]] const Json::object_t& members() const;
  [[nodiscard]] std::string path_to(std::string_view name) const;

  const Json* value_;
  std::string path_;
};

}  // namespace onepass::calibration
