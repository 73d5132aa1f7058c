#include <array>
#include <cmath>
#include <set>

#include "tool/files/heif.h"

namespace onepass::tool::heif {
namespace {

cv::Size next_size(Fields& fields, size_t width) {
  const auto across = static_cast<int64_t>(fields.number(width));
  return checked_size(across, static_cast<int64_t>(fields.number(width)));
}

cv::Size stated_size(const Container& container, Id id) {
  Fields fields(container.property(id, "ispe"));
  if (fields.rest.empty()) {
    fail("a picture has no size");
  }
  fields.bytes(4);
  return next_size(fields, 4);
}

void read_grid(const Container& container, Id id, Layout& layout) {
  const std::string data = container.item(id).data();
  Fields fields(data);
  const size_t width = (fields.number(2) & 1) != 0 ? 4 : 2;
  const auto rows = static_cast<int64_t>(fields.number(1)) + 1;
  const auto columns = static_cast<int64_t>(fields.number(1)) + 1;
  layout.size = next_size(fields, width);
  layout.columns = static_cast<int>(columns);
  layout.tiles = container.targets("dimg", id);
  if (std::ssize(layout.tiles) != rows * columns) {
    fail("its grid has the wrong number of tiles");
  }
  const cv::Size tile = stated_size(container, layout.tiles[0]);
  if (columns != (layout.size.width - 1) / tile.width + 1 ||
      rows != (layout.size.height - 1) / tile.height + 1 ||
      rows * columns * tile.area() > 2 * kMaxPixels) {
    fail("its tiles do not fit its grid");
  }
}

// Any turn or mirroring is a transposition or none, and then flips.
struct Turn {
  bool transposes = false;
  bool flips_x = false;
  bool flips_y = false;

  [[nodiscard]] Turn anticlockwise() const { return {!transposes, flips_y, !flips_x}; }

  [[nodiscard]] int orientation() const {
    constexpr std::array kByFlags{1, 2, 4, 3, 5, 6, 8, 7};
    return kByFlags.at((transposes ? 4 : 0) + (flips_y ? 2 : 0) + (flips_x ? 1 : 0));
  }
};

// The crop is a size and a shift from the centre, of the picture as `turn` has left it.
cv::Rect cropped(cv::Rect whole, Fields fields, Turn turn) {
  std::array<double, 4> values{};
  for (double& value : values) {
    value = static_cast<int32_t>(fields.number(4));
    value /= static_cast<double>(std::max<uint64_t>(fields.number(4), 1));
  }
  cv::Size2d size(std::round(values[0]), std::round(values[1]));
  cv::Point2d shift(turn.flips_x ? -values[2] : values[2], turn.flips_y ? -values[3] : values[3]);
  if (turn.transposes) {
    std::swap(size.width, size.height);
    std::swap(shift.x, shift.y);
  }
  const cv::Point2d corner(std::floor(whole.x + shift.x + (whole.width - size.width) / 2),
                           std::floor(whole.y + shift.y + (whole.height - size.height) / 2));
  const cv::Rect2d kept = cv::Rect2d(corner, size) & cv::Rect2d(whole);
  if (kept.empty()) {
    fail("its crop lies outside the picture");
  }
  return kept;
}

void read_transforms(const std::vector<Property>& properties, Layout& layout) {
  Turn turn;
  layout.shown = {{}, layout.size};
  for (const Property& property : properties) {
    Fields fields(property.data);
    if (property.type == "irot") {
      for (uint64_t quarters = fields.number(1) % 4; quarters > 0; --quarters) {
        turn = turn.anticlockwise();
      }
    } else if (property.type == "imir") {
      bool& flips = fields.number(1) % 2 == 0 ? turn.flips_y : turn.flips_x;
      flips = !flips;
    } else if (property.type == "clap") {
      layout.shown = cropped(layout.shown, fields, turn);
    }
  }
  layout.orientation = turn.orientation();
}

void read_colour(const std::vector<Property>& properties, Layout& layout) {
  for (const Property& property : properties) {
    Fields fields(property.data);
    const std::string_view kind = property.type == "colr" ? fields.bytes(4) : "";
    const auto code = [&] { return static_cast<int>(fields.number(2)); };
    if (kind == "nclx") {
      layout.colour = Colour{code(), code(), code(), fields.number(1) >= 128};
    } else if (kind == "prof" || kind == "rICC") {
      layout.profile = fields.rest;
    }
  }
}

}  // namespace

Layout::Layout(const Container& container, Id id, const Compression& compression) : tiles{id} {
  if (container.item(id).type == "grid") {
    read_grid(container, id, *this);
  } else {
    size = stated_size(container, id);
  }
  for (const Id tile : tiles) {
    if (const auto type = container.item(tile).type; type != compression.item_type) {
      fail("its picture is of the kind '" + printable(type) + "'");
    }
    const Sampling own =
        compression.sampling_of(container.property(tile, compression.settings_type));
    if (tile == tiles[0]) {
      tile_size = stated_size(container, tile);
      sampling = own;
    } else if (stated_size(container, tile) != tile_size || own != sampling) {
      fail("its tiles differ");
    }
  }
  read_transforms(container.properties_of(id), *this);
  read_colour(container.properties_of(tiles[0]), *this);
  read_colour(container.properties_of(id), *this);
}

bool Layout::can_be_encoded(const Compression& compression) const {
  // Neither library converts to any other matrix.
  const bool has_usual_matrix =
      std::set{0, 1, 2, 5, 6, 9}.contains(colour.value_or(Colour()).matrix);
  return has_usual_matrix && std::set{8, 10, 12}.contains(sampling.bits) &&
         std::set(tiles.begin(), tiles.end()).size() == tiles.size() &&
         compression.can_encode(tile_size);
}

}  // namespace onepass::tool::heif
