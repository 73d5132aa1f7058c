#include "onepass/calibration/field.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

namespace onepass::calibration {
namespace {

using Member = Json::object_t::value_type;

const char* kind_of(const Json& value) {
  switch (value.type()) {
    case Json::value_t::null:
      return "null";
    case Json::value_t::boolean:
      return "true or false";
    case Json::value_t::string:
      return "text";
    case Json::value_t::array:
      return "a list";
    case Json::value_t::object:
      return "an object";
    default:
      return "a number";
  }
}

}  // namespace

void Field::expect(bool is_right_kind, const char* wanted) const {
  if (!is_right_kind) {
    refuse(label(), " is ", kind_of(*value_), ", expected ", wanted);
  }
}

const Json::object_t& Field::members() const {
  expect(value_->is_object(), "an object");
  return value_->get_ref<const Json::object_t&>();
}

std::string Field::path_to(std::string_view name) const {
  return (path_.empty() ? "" : path_ + ".").append(name);
}

bool Field::has(std::string_view name) const {
  return std::ranges::count(members(), name, &Member::first) > 0;
}

Field Field::operator[](std::string_view name) const {
  if (const auto count = std::ranges::count(members(), name, &Member::first); count != 1) {
    refuse(path_to(name), count == 0 ? " is missing" : " appears twice");
  }
  return Field(std::ranges::find(members(), name, &Member::first)->second, path_to(name));
}

void Field::has_only(std::initializer_list<std::string_view> names) const {
  for (const Member& member : members()) {
    if (std::ranges::count(names, member.first) == 0) {
      std::string known;
      for (const std::string_view name : names) {
        known.append(known.empty() ? "" : ", ").append(name);
      }
      refuse(path_to(member.first), " is not a known field; expected ", known);
    }
  }
}

std::vector<std::pair<std::string, Field>> Field::entries() const {
  std::vector<std::pair<std::string, Field>> entries;
  std::unordered_set<std::string_view> seen;
  for (const Member& member : members()) {
    const Field field(member.second, path_ + "[\"" + member.first + "\"]");
    if (!seen.insert(member.first).second) {
      refuse(field.label(), " appears twice");
    }
    entries.emplace_back(member.first, field);
  }
  return entries;
}

std::vector<Field> Field::items() const {
  expect(value_->is_array(), "a list");
  std::vector<Field> items;
  items.reserve(value_->size());
  for (const Json& item : *value_) {
    items.emplace_back(item, path_ + "[" + std::to_string(items.size()) + "]");
  }
  return items;
}

std::vector<Field> Field::items(size_t count) const {
  expect(value_->is_array(), "a list");
  if (value_->size() != count) {
    refuse(label(), " has ", value_->size(), " items, expected ", count);
  }
  return items();
}

const std::string& Field::text() const {
  expect(value_->is_string(), "text");
  return value_->get_ref<const std::string&>();
}

void Field::has_text(std::string_view wanted) const {
  if (text() != wanted) {
    refuse(label(), " is \"", text(), "\", expected \"", wanted, "\"");
  }
}

double Field::number() const {
  expect(value_->is_number(), "a number");
  return value_->get<double>();
}

int64_t Field::whole_number(int64_t least, int64_t most) const {
  const double own = number();
  if (own < static_cast<double>(least) || own > static_cast<double>(most) ||
      own != std::floor(own)) {
    refuse(label(), " is ", own, ", expected a whole number from ", least, " to ", most);
  }
  return static_cast<int64_t>(own);
}

void Field::read(float& target) const {
  target = static_cast<float>(number());
  if (!std::isfinite(target)) {
    refuse(label(), " is ", number(), ", expected a finite float32");
  }
}

}  // namespace onepass::calibration
