#include <algorithm>
#include <opencv2/imgproc.hpp>
#include <set>

#include "tool/files/heif.h"
#include "tool/files/profiles.h"

namespace onepass::tool::heif {
namespace {

// A library that sees only the picture neither turns nor crops it, and cannot stumble over what is
// newer than itself, as libheif 1.15 does over the gain maps of iOS 18.
Container with_only(Container container, Id id, const Layout& layout) {
  std::set<Id> kept(layout.tiles.begin(), layout.tiles.end());
  kept.insert(id);
  const auto is_other = [&](const auto& entry) { return !kept.contains(entry.first); };
  std::erase_if(container.items, is_other);
  std::erase_if(container.properties, is_other);
  for (auto& [own, properties] : container.properties) {
    std::erase_if(properties, [](const Property& property) {
      return !is_one_of(property.type, {"hvcC", "av1C", "a1op", "a1lx", "lsel", "ispe", "pixi"}) &&
             (property.type != "colr" || !property.data.starts_with("nclx"));
    });
  }
  std::erase_if(container.references, [&](const Reference& reference) {
    return reference.from != id || reference.type != "dimg" || kept.size() == 1;
  });
  std::erase_if(container.other_header_boxes, [](const Box& box) { return box.type != "hdlr"; });
  container.trailer.clear();
  container.primary = id;
  container.items.at(id).is_hidden = false;
  return container;
}

// The whole of it, at full scale.
cv::Mat decoded(const Compression& compression, const Container& container, Id id,
                const Layout& layout, Colour& colour) {
  cv::Mat samples = compression.decode(with_only(container, id, layout), layout.sampling,
                                       layout.tile_size, colour);
  if (samples.cols < layout.size.width || samples.rows < layout.size.height) {
    fail("its picture is smaller than its header says");
  }
  samples.convertTo(samples, -1, full_scale(samples.depth()) / layout.sampling.white());
  return samples(cv::Rect({}, layout.size));
}

std::string_view purpose_of(const Container& container, Id auxiliary) {
  const std::string_view data = container.property(auxiliary, "auxC");
  const std::string_view name = data.substr(std::min<size_t>(4, data.size()));
  return name.substr(0, name.find('\0'));
}

std::optional<Id> alpha_item(const Container& container) {
  for (const Id id : container.sources("auxl", container.primary)) {
    if (is_one_of(purpose_of(container, id),
                  {"urn:mpeg:hevc:2015:auxid:1", "urn:mpeg:mpegB:cicp:systems:auxiliary:alpha"})) {
      return id;
    }
  }
  return std::nullopt;
}

cv::Mat with_alpha(const cv::Mat& colours, const Compression& compression,
                   const Container& container, Id id) {
  Colour unused;
  cv::Mat alpha = decoded(compression, container, id, Layout(container, id, compression), unused);
  cv::extractChannel(alpha, alpha, alpha.channels() / 2);
  Photo photo;
  photo.pixels = colours;
  cv::resize(alpha, photo.alpha, colours.size());
  return joined_with_alpha(photo);
}

void read_metadata(const Container& container, Origin& origin) {
  if (const auto id = exif_item(container)) {
    const std::string data = container.item(*id).data();
    Fields fields(data);
    fields.bytes(fields.number(4));
    if (!read_exif_block(fields.rest, origin.metadata)) {
      origin.unkeepable.insert("damaged EXIF");
    }
  }
  if (const auto id = xmp_item(container)) {
    origin.metadata.xmp = container.item(*id).data();
  }
}

// Names all but the picture and its metadata, for an output that has no place for it.
void list_contents(const Container& container, Origin& origin) {
  std::set<Id> known{container.primary};
  for (const auto id : {alpha_item(container), exif_item(container), xmp_item(container)}) {
    known.insert(id.value_or(container.primary));
  }
  std::set<Id> auxiliary;
  for (const Reference& reference : container.references) {
    if (reference.type == "dimg") {
      known.insert(reference.to.begin(), reference.to.end());
    } else if (reference.type == "thmb") {
      known.insert(reference.from);
    } else if (reference.type == "auxl") {
      auxiliary.insert(reference.from);
    }
  }
  for (const auto& [id, item] : container.items) {
    const std::string_view purpose = purpose_of(container, id);
    if (item.type == "tmap" || purpose.ends_with("gainmap")) {
      origin.unportable.insert("gain map");
    } else if (known.contains(id)) {
      continue;
    } else if (purpose.ends_with("auxid:2") || purpose.ends_with("depth")) {
      origin.unportable.insert("depth map");
    } else if (container.property(id, "ispe").empty()) {
      origin.unportable.insert("further metadata");
    } else if (auxiliary.contains(id) || item.is_hidden) {
      origin.unportable.insert("mattes or other hidden pictures");
    } else {
      origin.unkeepable.insert("match with the further pictures that it holds");
    }
  }
  if (!container.trailer.empty()) {
    origin.unportable.insert("the video or other data after the picture");
  }
}

}  // namespace

std::optional<Id> exif_item(const Container& container) {
  for (const Id id : container.sources("cdsc", container.primary)) {
    if (container.item(id).type == "Exif") {
      return id;
    }
  }
  return std::nullopt;
}

std::optional<Id> xmp_item(const Container& container) {
  for (const Id id : container.sources("cdsc", container.primary)) {
    const Item& item = container.item(id);
    const size_t at = item.labels.find(kXmpLabels);
    // A further label would name a compression.
    if (item.type == "mime" && at != std::string_view::npos &&
        item.labels.size() <= at + kXmpLabels.size() + 1) {
      return id;
    }
  }
  return std::nullopt;
}

cv::Mat read(const Compression& compression, std::string_view file, Extent extent, Origin& origin,
             Notices& notices) {
  const Container container(file);
  const Layout layout(container, container.primary, compression);
  const std::optional<Id> alpha = alpha_item(container);
  origin.size = layout.shown.size();
  origin.orientation = layout.orientation;  // viewers ignore the EXIF tag in these formats
  if (!layout.can_be_encoded(compression)) {
    origin.written_as = alpha || layout.sampling.bits > 8 ? Format::kPng : Format::kJpeg;
  }
  read_metadata(container, origin);
  Colour colour = layout.colour.value_or(Colour());
  cv::Mat samples;
  if (extent == Extent::kWhole) {
    samples = decoded(compression, container, container.primary, layout, colour);
  }
  origin.metadata.profile = layout.profile;
  const bool is_hdr = colour.transfer == 16 || colour.transfer == 18;  // which no profile can hold
  if (layout.profile.empty() || is_hdr) {
    origin.implied_profile = profile_of_codes(colour.primaries, colour.transfer);
  }
  if (extent == Extent::kHeader) {
    return {};
  }

  if (alpha) {
    samples = with_alpha(samples, compression, container, *alpha);
    origin.is_premultiplied = !container.targets("prem", container.primary).empty();
  }
  list_contents(container, origin);
  constexpr int64_t kMostPadding = 4096;
  if (container.unused_bytes > kMostPadding) {
    notices.push_back(std::to_string(container.unused_bytes) +
                      " bytes that nothing in it refers to were left out");
  }
  origin.settings = Settings{std::string(file), colour};
  return samples.size() == origin.size && samples.isContinuous() ? samples
                                                                 : samples(layout.shown).clone();
}

}  // namespace onepass::tool::heif
