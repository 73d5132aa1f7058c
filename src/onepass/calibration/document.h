// A parsed JSON document, and reading it with errors that name the field. Whoever opens the file
// parses the text, with their own JSON library.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "onepass/core/error.h"

namespace onepass::calibration {

class BadCalibration : public Error {
 public:
  using Error::Error;
};

template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw BadCalibration(message.str());
}

struct Member;

struct Value {
  using List = std::vector<Value>;
  using Object = std::vector<Member>;  // in the file's order, repeats included

  std::variant<std::nullptr_t, bool, int64_t, double, std::string, List, Object> content;
};

struct Member {
  std::string name;
  Value value;
};

// Written as the shortest decimal that reads back as the same float.
Value to_value(float number);

template <typename Item, size_t kCount>
Value to_value(const std::array<Item, kCount>& items) {
  Value::List list;
  list.reserve(kCount);
  for (const Item& item : items) {
    list.push_back(to_value(item));
  }
  return {std::move(list)};
}

// A value and the way to it, such as images["a.jpg"].color[3].
class Field {
 public:
  explicit Field(const Value& value, std::string path = "")
      : value_(&value), path_(std::move(path)) {}

  [[nodiscard]] bool has(std::string_view name) const;
  [[nodiscard]] Field operator[](std::string_view name) const;
  // A misspelt field must not pass for an absent one.
  void has_only(std::initializer_list<std::string_view> names) const;
  // For an object whose names are the user's.
  [[nodiscard]] std::vector<std::pair<std::string, Field>> entries() const;
  [[nodiscard]] std::vector<Field> items() const;
  [[nodiscard]] const std::string& text() const;
  [[nodiscard]] double number() const;

  void read(float& target) const;

  template <typename Item, size_t kCount>
  void read(std::array<Item, kCount>& target) const {
    const std::vector<Field> list = items();
    if (list.size() != kCount) {
      refuse(label(), " has ", list.size(), " items, expected ", kCount);
    }
    for (size_t index = 0; index < kCount; ++index) {
      list[index].read(target[index]);
    }
  }

  [[nodiscard]] std::string label() const { return path_.empty() ? "the file" : path_; }

 private:
  template <typename Kind>
  const Kind& as(const char* wanted) const;
  [[nodiscard]] std::string path_to(std::string_view name) const;

  const Value* value_;
  std::string path_;
};

}  // namespace onepass::calibration
