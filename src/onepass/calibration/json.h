// Between a file's bytes and the JSON library's values.
#pragma once

#include <array>
#include <cstddef>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

static_assert(NLOHMANN_JSON_VERSION_MAJOR * 100 + NLOHMANN_JSON_VERSION_MINOR >= 309,
              "onepass needs version 3.9 or later of nlohmann's JSON library");

namespace onepass::calibration {

// Ordered, since PPISP's cameras may be matched by their position.
using Json = nlohmann::ordered_json;

// Takes UTF-8 or UTF-16. An object keeps a repeated name, for its reader to refuse.
Json parse_json(std::string_view bytes);

// In UTF-8. A number that is not finite becomes null.
std::string json_text(const Json& value, int indent);

// Unlike object[name], this does not search the names, which is slow for a million images.
inline void append(Json& object, const std::string& name, Json value) {
  object.get_ref<Json::object_t&>().emplace_back(name, std::move(value));
}

// With room for that many, since growing would copy every value.
Json empty_object(size_t members);

// The shortest decimal that reads back as the same float.
Json json_of(float number);

template <typename Item, size_t kCount>
Json json_of(const std::array<Item, kCount>& items) {
  Json::array_t list;
  list.reserve(kCount);
  for (const Item& item : items) {
    list.push_back(json_of(item));
  }
  return list;
}

}  // namespace onepass::calibration
