// The container that HEIC and AVIF share (ISO/IEC 23008-12): numbered items, such as pictures,
// tiles and EXIF, with their properties and the references between them. Neither library writes
// back a depth map or a gain map, so the container is handled here and only pixels go through them.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "tool/files/bytes.h"

namespace onepass::tool::heif {

using Id = uint32_t;

// Takes big-endian fields from the front. Throws if there are too few bytes.
class Fields {
 public:
  explicit Fields(std::string_view data) : rest(data) {}

  std::string_view bytes(uint64_t count);
  uint64_t number(size_t width) { return load_integer(bytes(width), 0, width, Endian::kBig); }

  std::string_view rest;
};

// Every view here is of the file, or of other bytes that outlive the container.
struct Box {
  std::string_view type;
  std::string_view data;
};

struct Property : Box {
  bool is_essential = false;
};

struct Item {
  std::string_view type;
  std::string_view labels;  // its name, and for some types a content type, each ended by a null
  bool is_hidden = false;
  bool is_inline = false;  // stored in the header, as a grid's few bytes are
  std::vector<std::string_view> pieces;

  [[nodiscard]] std::string data() const;
};

struct Reference {
  std::string_view type;
  Id from;
  std::vector<Id> to;
};

struct Container {
  // Throws for a damaged file, and for a sequence.
  explicit Container(std::string_view file);

  [[nodiscard]] std::string bytes() const;

  [[nodiscard]] const Item& item(Id id) const;
  [[nodiscard]] const std::vector<Property>& properties_of(Id id) const;
  // The data of the first that has this type and starts with `prefix`, or nothing.
  [[nodiscard]] std::string_view property(Id id, std::string_view type,
                                          std::string_view prefix = {}) const;
  [[nodiscard]] std::vector<Id> targets(std::string_view type, Id from) const;
  [[nodiscard]] std::vector<Id> sources(std::string_view type, Id to) const;

  std::string_view brands;
  Id primary = 0;
  std::map<Id, Item> items;
  std::map<Id, std::vector<Property>> properties;  // groups of items may have some too
  std::vector<Reference> references;
  std::vector<Box> other_header_boxes;
  std::vector<std::string_view> trailer;  // all else in the file, such as a motion photo's video
  int64_t unused_bytes = 0;               // among the items' data, which `bytes` leaves out
};

[[noreturn]] void fail(const std::string& cause);

// Whether the file starts by listing one of these brands.
bool has_brand(std::string_view file, std::initializer_list<std::string_view> brands);

}  // namespace onepass::tool::heif
