#include <algorithm>
#include <deque>
#include <opencv2/imgproc.hpp>
#include <set>

#include "tool/files/heif.h"
#include "tool/files/previews.h"

namespace onepass::tool::heif {
namespace {

using namespace std::string_view_literals;

constexpr size_t kMostThumbnails = 8;

// The part of a picture that a tile holds. Beyond the picture's edges, its last pixels repeat.
cv::Mat tile_of(const cv::Mat& picture, cv::Rect place) {
  const int left = std::clamp(place.x, 0, picture.cols - 1);
  const int top = std::clamp(place.y, 0, picture.rows - 1);
  const cv::Rect inner(left, top, std::clamp(place.br().x, left + 1, picture.cols) - left,
                       std::clamp(place.br().y, top + 1, picture.rows) - top);
  const int before = std::clamp(left - place.x, 0, place.width - inner.width);
  const int above = std::clamp(top - place.y, 0, place.height - inner.height);
  cv::Mat tile;
  cv::copyMakeBorder(picture(inner), tile, above, place.height - inner.height - above, before,
                     place.width - inner.width - before,
                     cv::BORDER_REPLICATE | cv::BORDER_ISOLATED);
  return tile;
}

class Editor {
 public:
  Editor(const Compression& compression, std::string_view file)
      : container(file), compression_(&compression) {}

  void set_pixels(const Layout& layout, const cv::Mat& picture, const Colour& colour) {
    const Sampling sampling = layout.sampling;
    const bool is_grey = sampling.chroma == Chroma::kGrey;
    for (int index = 0; const Id id : layout.tiles) {
      const cv::Point corner(index % layout.columns * layout.tile_size.width,
                             index / layout.columns * layout.tile_size.height);
      ++index;
      cv::Mat tile = tile_of(picture, {corner - layout.shown.tl(), layout.tile_size});
      if (is_grey != (tile.channels() == 1)) {
        cv::cvtColor(tile, tile, is_grey ? cv::COLOR_RGB2GRAY : cv::COLOR_GRAY2RGB);
      }
      tile.convertTo(tile, sampling.bits > 8 ? CV_16U : CV_8U,
                     sampling.white() / full_scale(tile.depth()));
      take_over(id, Container(kept(compression_->encode(tile, sampling, colour))));
    }
  }

  // One that could not show the new picture as it showed the old is removed.
  void renew_thumbnail(Id id, const Layout& photo, const cv::Mat& picture, const Colour& colour) {
    if (is_one_of(container.item(id).type, {compression_->item_type, "grid"})) {
      const Layout layout(container, id, *compression_);
      const double stretch = layout.shown.size().aspectRatio() / picture.size().aspectRatio();
      if (layout.can_be_encoded(*compression_) && layout.orientation == photo.orientation &&
          std::abs(stretch - 1) < 0.05 && layout.size.area() <= photo.size.area()) {
        copy_colour(container.primary, id, layout);
        set_pixels(layout, shrunk(picture, layout.shown.size()), colour);
        return;
      }
    }
    remove(id);
  }

  // Says sRGB unless there is a profile.
  Colour set_profile(const Layout& layout, const std::string& profile, Colour colour) {
    colour.primaries = profile.empty() ? 1 : 2;
    colour.transfer = profile.empty() ? 13 : 2;
    std::string codes = "nclx";
    for (const int code : {colour.primaries, colour.transfer, colour.matrix}) {
      codes += stored_integer(code, 2, Endian::kBig);
    }
    std::vector<Property> properties{
        {{"colr", kept(codes + (colour.is_full_range ? '\x80' : '\0'))}}};
    if (!profile.empty()) {
      properties.push_back({{"colr", kept("prof" + profile)}});
    }
    set_colour(container.primary, layout, properties);
    return colour;
  }

  void set_metadata(std::optional<Id> id, std::string_view type, std::string_view labels,
                    std::string data) {
    if (!id) {
      id = unused_id();
      container.items[*id] = {type, labels, true, false, {}};
      container.references.push_back({"cdsc", *id, {container.primary}});
    }
    container.items.at(*id).pieces = {kept(std::move(data))};
  }

  Container container;

 private:
  std::string_view kept(std::string bytes) { return storage_.emplace_back(std::move(bytes)); }

  void take_over(Id id, const Container& encoded) {
    Item& item = container.items.at(id);
    item.pieces = encoded.item(encoded.primary).pieces;
    item.is_inline = false;
    auto& properties = container.properties.at(id);
    // These describe the layers of the old data.
    std::erase_if(properties, [](const Property& property) {
      return is_one_of(property.type, {"a1op", "a1lx", "lsel"});
    });
    const std::string_view type = compression_->settings_type;
    std::ranges::find(properties, type, &Property::type)->data =
        encoded.property(encoded.primary, type);
  }

  // Descriptions must come before any turn or crop.
  void set_colour(Id id, const Layout& layout, const std::vector<Property>& colour) {
    std::set<Id> owners(layout.tiles.begin(), layout.tiles.end());
    owners.insert(id);
    for (const Id owner : owners) {
      auto& properties = container.properties[owner];
      std::erase_if(properties, [](const Property& property) { return property.type == "colr"; });
      properties.insert(properties.begin(), colour.begin(), colour.end());
    }
  }

  void copy_colour(Id from, Id to, const Layout& layout) {
    std::vector<Property> colour = container.properties_of(from);
    std::erase_if(colour, [](const Property& property) { return property.type != "colr"; });
    set_colour(to, layout, colour);
  }

  // With its tiles.
  void remove(Id id) {
    std::vector<Id> ids = container.targets("dimg", id);
    std::erase_if(ids, [&](Id tile) { return container.sources("dimg", tile).size() > 1; });
    ids.push_back(id);
    for (const Id own : ids) {
      container.items.erase(own);
      container.properties.erase(own);
      std::erase_if(container.references, [&](Reference& reference) {
        std::erase(reference.to, own);
        return reference.from == own || reference.to.empty();
      });
    }
  }

  // Groups of items are numbered along with the items.
  [[nodiscard]] Id unused_id() const {
    const auto& boxes = container.other_header_boxes;
    const auto is_in_groups = [&](Id id) {
      return std::ranges::any_of(boxes, [&](const Box& box) {
        return box.type == "grpl" &&
               box.data.find(stored_integer(id, 4, Endian::kBig)) != std::string_view::npos;
      });
    };
    Id id = 1;
    while (container.items.contains(id) || container.properties.contains(id) || is_in_groups(id)) {
      ++id;
    }
    return id;
  }

  const Compression* compression_;
  std::deque<std::string> storage_;
};

// A Samsung motion photo ends with a note of where its video starts in the file.
void move_video_offset(std::string& file, std::string_view old_file) {
  constexpr auto kNote = "MotionPhoto_Datampv2"sv;
  const size_t note = file.rfind(kNote);
  const size_t at = note + kNote.size();
  if (note != std::string::npos && at + 4 <= file.size()) {
    const size_t offset = load_integer(file, at, 4, Endian::kBig) + file.size() - old_file.size();
    file.replace(at, 4, stored_integer(offset, 4, Endian::kBig));
  }
}

}  // namespace

Bytes write(const Compression& compression, const Output& output) {
  CV_Assert(output.origin != nullptr);
  const auto& settings = output.settings<Settings>();
  Editor editor(compression, settings.file);
  const Container& container = editor.container;
  const Layout layout(container, container.primary, compression);
  Photo photo;
  split_alpha(output.samples, photo);  // the file's own alpha stays as it is
  const Colour colour = output.encoding.keeps_profile
                            ? settings.colour
                            : editor.set_profile(layout, output.metadata.profile, settings.colour);
  editor.set_pixels(layout, photo.pixels, colour);
  const std::vector<Id> thumbnails = container.sources("thmb", container.primary);
  if (thumbnails.size() > kMostThumbnails) {
    fail("it has more than " + std::to_string(kMostThumbnails) + " thumbnails");
  }
  for (const Id id : thumbnails) {
    if (id != container.primary && std::ranges::count(layout.tiles, id) == 0) {
      editor.renew_thumbnail(id, layout, photo.pixels, colour);
    }
  }
  editor.set_metadata(exif_item(container), "Exif", "\0"sv,
                      std::string("\0\0\0\6Exif\0\0"sv) + marked_exif(output));
  editor.set_metadata(xmp_item(container), "mime", kXmpLabels, output.metadata.xmp);
  std::string file = container.bytes();
  move_video_offset(file, settings.file);
  return {file.begin(), file.end()};
}

}  // namespace onepass::tool::heif
