#include "tool/files/heif_boxes.h"

#include <algorithm>
#include <set>
#include <stdexcept>

namespace onepass::tool::heif {
namespace {

// Finding an item's references takes time in step with their number.
constexpr size_t kMostItems = 8192;

Box next_box(Fields& fields) {
  const size_t before = fields.rest.size();
  uint64_t size = fields.number(4);
  const std::string_view type = fields.bytes(4);
  if (size <= 1) {
    size = size == 1 ? fields.number(8) : before;
  }
  return {type, fields.bytes(size - (before - fields.rest.size()))};
}

std::vector<Box> boxes_in(std::string_view data) {
  std::vector<Box> boxes;
  for (Fields fields(data); !fields.rest.empty();) {
    boxes.push_back(next_box(fields));
  }
  return boxes;
}

// Of a box that starts with a version and flags.
struct Versioned : Fields {
  explicit Versioned(std::string_view data) : Fields(data), version(number(1)), flags(number(3)) {}

  // Identifiers, and counts of them, are wider from some version on.
  Id id(uint64_t wide_from) { return number(version >= wide_from ? 4 : 2); }

  uint64_t version, flags;
};

void read_entries(Versioned list, Container& container) {
  list.id(1);
  for (const Box& box : boxes_in(list.rest)) {
    Versioned entry(box.data);
    Item& item = container.items[entry.id(3)];
    if (entry.version < 2 || entry.number(2) != 0) {
      fail("an item is encrypted, or has no type");
    }
    item.type = entry.bytes(4);
    item.labels = entry.rest;
    item.is_hidden = (entry.flags & 1) != 0;
  }
}

void read_places(Versioned list, std::string_view file, std::string_view inline_data,
                 Container& container) {
  const uint64_t widths = list.number(2);
  // Items may share their bytes, but not so as to make a small file huge.
  uint64_t budget = file.size() + (uint64_t{1} << 26);
  for (Id count = list.id(2); count > 0; --count) {
    Item& item = container.items[list.id(2)];
    const uint64_t method = list.version >= 1 ? list.number(2) : 0;
    if (list.number(2) != 0 || method > 1) {
      fail("an item's data is kept elsewhere");
    }
    item.is_inline = method == 1;
    const uint64_t base = list.number(widths >> 4 & 15);
    for (uint64_t pieces = list.number(2); pieces > 0; --pieces) {
      list.number(list.version >= 1 ? widths & 15 : 0);
      Fields store(item.is_inline ? inline_data : file);
      store.bytes(base + list.number(widths >> 12));
      const uint64_t length = list.number(widths >> 8 & 15);
      const size_t size =
          item.pieces.emplace_back(length > 0 ? store.bytes(length) : store.rest).size();
      if (size + 16 > budget) {
        fail("its items overlap");
      }
      budget -= size + 16;
      container.unused_bytes -= item.is_inline ? 0 : static_cast<int64_t>(size);
    }
  }
}

void read_properties(std::string_view data, Container& container) {
  std::vector<Box> all;
  for (const Box& box : boxes_in(data)) {
    if (box.type == "ipco") {
      all = boxes_in(box.data);
    } else if (box.type == "ipma") {
      Versioned list(box.data);
      const size_t width = 1 + (list.flags & 1);
      const uint64_t essential = uint64_t{1} << (8 * width - 1);
      for (uint64_t count = list.number(4); count > 0; --count) {
        auto& properties = container.properties[list.id(1)];
        for (uint64_t links = list.number(1); links > 0; --links) {
          const uint64_t link = list.number(width);
          if (link % essential > all.size()) {
            fail("a property is missing");
          }
          if (link % essential > 0) {
            properties.push_back({all[link % essential - 1], link >= essential});
          }
        }
      }
    }
  }
}

void read_references(Versioned list, Container& container) {
  const size_t width = list.version >= 1 ? 4 : 2;
  size_t total = 0;
  for (const Box& box : boxes_in(list.rest)) {
    Fields fields(box.data);
    Reference reference{box.type, static_cast<Id>(fields.number(width)), {}};
    for (uint64_t count = fields.number(2); count > 0; --count) {
      reference.to.push_back(fields.number(width));
    }
    total += 1 + reference.to.size();
    if (total > 4 * kMostItems) {
      fail("it has too many references");
    }
    container.references.push_back(std::move(reference));
  }
}

void read_header(std::string_view header, std::string_view file, Container& container) {
  const std::vector<Box> boxes = boxes_in(Versioned(header).rest);
  const auto inline_data = std::ranges::find(boxes, "idat", &Box::type);
  for (const Box& box : boxes) {
    if (box.type == "pitm") {
      container.primary = Versioned(box.data).id(1);
    } else if (box.type == "iinf") {
      read_entries(Versioned(box.data), container);
    } else if (box.type == "iloc") {
      read_places(Versioned(box.data), file, inline_data != boxes.end() ? inline_data->data : "",
                  container);
    } else if (box.type == "iprp") {
      read_properties(box.data, container);
    } else if (box.type == "iref") {
      read_references(Versioned(box.data), container);
    } else if (box.type != "idat") {
      container.other_header_boxes.push_back(box);
    }
  }
  std::erase_if(container.items, [](const auto& entry) { return entry.second.type.empty(); });
  if (container.items.size() > kMostItems) {
    fail("it has more than " + std::to_string(kMostItems) + " items");
  }
}

}  // namespace

void fail(const std::string& cause) {
  throw std::runtime_error("damaged or unsupported HEIC or AVIF: " + cause);
}

std::string_view Fields::bytes(uint64_t count) {
  if (count > rest.size()) {
    fail("it is cut short");
  }
  const std::string_view taken = rest.substr(0, count);
  rest.remove_prefix(count);
  return taken;
}

std::string Item::data() const {
  std::string whole;
  for (const std::string_view piece : pieces) {
    whole += piece;
  }
  return whole;
}

Container::Container(std::string_view file) {
  bool has_header = false;
  bool has_data = false;
  for (Fields fields(file); !fields.rest.empty();) {
    const std::string_view rest = fields.rest;
    const bool is_box = rest.size() >= 8 && load_integer(rest, 0, 4, Endian::kBig) <= rest.size();
    if (has_header && has_data && !is_box) {
      trailer.push_back(rest);
      break;
    }
    const Box box = next_box(fields);
    if (box.type == "ftyp" && brands.empty()) {
      brands = box.data;
    } else if (box.type == "meta" && !has_header) {
      read_header(box.data, file, *this);
      has_header = true;
    } else if (box.type == "mdat" && (trailer.empty() || !has_data)) {
      unused_bytes += std::ssize(box.data);
      has_data = true;
    } else if (box.type == "moov") {
      throw std::runtime_error("an animation or a sequence of pictures is not supported");
    } else if (box.type != "free" && box.type != "skip") {
      trailer.push_back(rest.substr(0, rest.size() - fields.rest.size()));
    }
  }
}

const Item& Container::item(Id id) const {
  if (!items.contains(id)) {
    fail("a picture is missing");
  }
  return items.at(id);
}

const std::vector<Property>& Container::properties_of(Id id) const {
  static const std::vector<Property> none;
  return properties.contains(id) ? properties.at(id) : none;
}

std::string_view Container::property(Id id, std::string_view type, std::string_view prefix) const {
  for (const Property& property : properties_of(id)) {
    if (property.type == type && property.data.starts_with(prefix)) {
      return property.data;
    }
  }
  return {};
}

std::vector<Id> Container::targets(std::string_view type, Id from) const {
  std::vector<Id> ids;
  for (const Reference& reference : references) {
    if (reference.from == from && reference.type == type) {
      ids.insert(ids.end(), reference.to.begin(), reference.to.end());
    }
  }
  return ids;
}

std::vector<Id> Container::sources(std::string_view type, Id to) const {
  std::set<Id> ids;
  for (const Reference& reference : references) {
    if (reference.type == type && std::ranges::count(reference.to, to) != 0 &&
        items.contains(reference.from)) {
      ids.insert(reference.from);
    }
  }
  return {ids.begin(), ids.end()};
}

bool has_brand(std::string_view file, std::initializer_list<std::string_view> brands) {
  if (file.size() < 12 || file.substr(4, 4) != "ftyp") {
    return false;
  }
  const std::string_view box = file.substr(0, load_integer(file, 0, 4, Endian::kBig));
  for (size_t at = 8; at + 4 <= box.size(); at += 4) {
    if (is_one_of(box.substr(at, 4), brands)) {
      return true;
    }
  }
  return false;
}

}  // namespace onepass::tool::heif
