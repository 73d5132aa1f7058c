#include "onepass/calibration/document.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>

namespace onepass::calibration {

Value to_value(float number) {
  std::array<char, 32> digits{};
  const char* end = std::to_chars(digits.begin(), digits.end(), number).ptr;
  double shortest = 0;
  std::from_chars(digits.begin(), end, shortest);
  // Rounding twice, to a double and then to a float, changes a few values.
  return {static_cast<float>(shortest) == number ? shortest : double{number}};
}

template <typename Kind>
const Kind& Field::as(const char* wanted) const {
  constexpr std::array kKinds{"null", "true or false", "a number", "a number",
                              "text", "a list",        "an object"};
  if (!std::holds_alternative<Kind>(value_->content)) {
    refuse(label(), " is ", kKinds.at(value_->content.index()), ", expected ", wanted);
  }
  return std::get<Kind>(value_->content);
}

std::string Field::path_to(std::string_view name) const {
  return (path_.empty() ? "" : path_ + ".").append(name);
}

bool Field::has(std::string_view name) const {
  return std::ranges::count(as<Value::Object>("an object"), name, &Member::name) > 0;
}

Field Field::operator[](std::string_view name) const {
  const auto& members = as<Value::Object>("an object");
  if (const auto count = std::ranges::count(members, name, &Member::name); count != 1) {
    refuse(path_to(name), count == 0 ? " is missing" : " appears twice");
  }
  return Field(std::ranges::find(members, name, &Member::name)->value, path_to(name));
}

void Field::has_only(std::initializer_list<std::string_view> names) const {
  for (const Member& member : as<Value::Object>("an object")) {
    if (std::ranges::count(names, member.name) == 0) {
      std::string known;
      for (const std::string_view name : names) {
        known.append(known.empty() ? "" : ", ").append(name);
      }
      refuse(path_to(member.name), " is not a known field; expected ", known);
    }
  }
}

std::vector<std::pair<std::string, Field>> Field::entries() const {
  std::vector<std::pair<std::string, Field>> entries;
  std::set<std::string_view> seen;
  for (const Member& member : as<Value::Object>("an object")) {
    const Field field(member.value, path_ + "[\"" + member.name + "\"]");
    if (!seen.insert(member.name).second) {
      refuse(field.label(), " appears twice");
    }
    entries.emplace_back(member.name, field);
  }
  return entries;
}

std::vector<Field> Field::items() const {
  std::vector<Field> items;
  for (const Value& item : as<Value::List>("a list")) {
    items.emplace_back(item, path_ + "[" + std::to_string(items.size()) + "]");
  }
  return items;
}

const std::string& Field::text() const { return as<std::string>("text"); }

double Field::number() const {
  const auto* whole = std::get_if<int64_t>(&value_->content);
  return whole != nullptr ? static_cast<double>(*whole) : as<double>("a number");
}

void Field::read(float& target) const {
  target = static_cast<float>(number());
  if (!std::isfinite(target)) {
    refuse(label(), " is ", number(), ", expected a finite float32");
  }
}

}  // namespace onepass::calibration
