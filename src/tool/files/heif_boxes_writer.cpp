// A container as the bytes of a file.
#include <algorithm>
#include <stdexcept>

#include "tool/files/heif_boxes.h"

namespace onepass::tool::heif {
namespace {

std::string number(size_t value, size_t width) {
  if (value >> 8 * width != 0) {
    throw std::runtime_error("it is too large to be written as HEIC or AVIF");
  }
  return stored_integer(value, width, Endian::kBig);
}

std::string box(std::string_view type, std::string_view data) {
  return number(8 + data.size(), 4).append(type).append(data);
}

std::string versioned(std::string_view type, size_t version, size_t flags,
                      const std::string& data) {
  return box(type, number(version, 1) + number(flags, 3) + data);
}

class Header {
 public:
  explicit Header(const Container& container)
      : container_(&container),
        wide_(container.items.rbegin()->first > UINT16_MAX ||
                      container.properties.rbegin()->first > UINT16_MAX
                  ? 1
                  : 0) {}

  // For the items' data in order, from this place in the file on.
  [[nodiscard]] std::string bytes(size_t data_start) const {
    std::string first;
    std::string last;
    for (const Box& other : container_->other_header_boxes) {
      (is_one_of(other.type, {"hdlr", "dinf"}) ? first : last) += box(other.type, other.data);
    }
    return box("ftyp", container_->brands) +
           versioned("meta", 0, 0,
                     first + versioned("pitm", wide_, 0, id(container_->primary)) + entries() +
                         references() + properties() + last + places(data_start));
  }

 private:
  [[nodiscard]] std::string id(size_t value) const { return number(value, 2 + 2 * wide_); }

  [[nodiscard]] std::string entries() const {
    std::string list = id(container_->items.size());
    for (const auto& [own, item] : container_->items) {
      list += versioned("infe", 2 + wide_, item.is_hidden ? 1 : 0,
                        (id(own) + number(0, 2)).append(item.type).append(item.labels));
    }
    return versioned("iinf", wide_, 0, list);
  }

  [[nodiscard]] std::string references() const {
    std::string list;
    for (const Reference& reference : container_->references) {
      std::string ids = id(reference.from) + number(reference.to.size(), 2);
      for (const Id to : reference.to) {
        ids += id(to);
      }
      list += box(reference.type, ids);
    }
    return list.empty() ? "" : versioned("iref", wide_, 0, list);
  }

  // Equal properties are stored once.
  [[nodiscard]] std::string properties() const {
    std::map<std::pair<std::string_view, std::string_view>, size_t> places;
    std::string all;
    for (const auto& [own, list] : container_->properties) {
      for (const Property& property : list) {
        if (places.try_emplace({property.type, property.data}, places.size() + 1).second) {
          all += box(property.type, property.data);
        }
      }
    }
    const size_t width = places.size() > INT8_MAX ? 2 : 1;
    const size_t essential = size_t{1} << (8 * width - 1);
    std::string links = number(container_->properties.size(), 4);
    for (const auto& [own, list] : container_->properties) {
      links += id(own) + number(list.size(), 1);
      for (const Property& property : list) {
        const size_t place = places.at({property.type, property.data});
        links += number(place + (property.is_essential ? essential : 0), width);
      }
    }
    return box("iprp", box("ipco", all) + versioned("ipma", wide_, width - 1, links));
  }

  [[nodiscard]] std::string places(size_t next) const {
    constexpr size_t kFourByteOffsetsAndLengths = 0x4400;
    std::string inline_data;
    std::string list = number(kFourByteOffsetsAndLengths, 2) + id(container_->items.size());
    for (const auto& [own, item] : container_->items) {
      const std::string data = item.data();
      list += id(own) + number(item.is_inline ? 1 : 0, 2) + number(0, 2);
      list += number(data.empty() ? 0 : 1, 2);
      if (!data.empty()) {
        list += number(item.is_inline ? inline_data.size() : next, 4) + number(data.size(), 4);
      }
      if (item.is_inline) {
        inline_data += data;
      } else {
        next += data.size();
      }
    }
    return (inline_data.empty() ? "" : box("idat", inline_data)) +
           versioned("iloc", 1 + wide_, 0, list);
  }

  const Container* container_;
  size_t wide_;  // 1 if identifiers need four bytes, which later versions of the boxes give them
};

}  // namespace

std::string Container::bytes() const {
  std::string data;
  for (const auto& [id, item] : items) {
    data += item.is_inline ? "" : item.data();
  }
  const Header header(*this);
  std::string file = header.bytes(header.bytes(0).size() + 8) + box("mdat", data);
  for (const std::string_view piece : trailer) {
    file += piece;
  }
  return file;
}

}  // namespace onepass::tool::heif
