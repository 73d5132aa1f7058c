#include "tool/cameras.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <map>
#include <set>
#include <sstream>

#include "tool/lens_settings.h"
#include "tool/names.h"

namespace onepass::tool {
namespace {

using calibration::PhotoSet;

// All that tells one photo's camera from another's. Empty text is unknown.
struct Shot {
  int32_t input;
  std::string medium;  // what made its pixels from the sensor's values
  cv::Size size;
  Capture capture;
  LensSetting setting;
  std::string colmap_camera, folder;
  bool wraps_around;
};

struct Group {
  std::vector<Shot> shots;
  std::vector<std::string> labels;  // what sets it apart, for its name
};

using Groups = std::vector<Group>;

const char* medium_of(const Input& input) {
  const Description& photo = input.description;
  if (photo.is_float) {
    return "float";
  }
  if (input.video != nullptr) {
    return "video";
  }
  return photo.written_as == Format::kTiff && photo.format != Format::kTiff ? "raw" : "photo";
}

// A photo takes its size from the first of its COLMAP camera, which it may be a shrunken copy of,
// and its body too if it has no EXIF.
std::vector<Shot> shots_of(const std::vector<Input>& inputs,
                           const std::vector<CameraHints>& hints) {
  std::vector<Shot> shots;
  std::map<std::string, cv::Size> sizes;
  std::map<std::string, std::string> bodies;
  for (int32_t index = 0; index < std::ssize(inputs); ++index) {
    const Input& input = inputs[index];
    const Description& photo = input.description;
    if (input.is_skipped) {
      continue;
    }
    const auto& [id, wraps_around] = hints[index];
    // The frames of a video are as the photos of a folder.
    const auto folder =
        input.relative.parent_path() / (input.video != nullptr ? input.path.filename() : "");
    Shot& shot = shots.emplace_back(Shot{index,
                                         medium_of(input),
                                         photo.size,
                                         photo.capture,
                                         {photo.capture.focal_length, photo.exposure.aperture},
                                         id ? "camera_" + std::to_string(*id) : "",
                                         folder.empty() ? "./" : as_text(folder),
                                         wraps_around});
    if (id) {
      shot.size = sizes.emplace(shot.colmap_camera, shot.size).first->second;
    }
    if (id && !shot.capture.body.empty()) {
      bodies.emplace(shot.colmap_camera, shot.capture.body);
    }
  }
  for (Shot& shot : shots) {
    if (shot.capture.body.empty() && bodies.contains(shot.colmap_camera)) {
      shot.capture.body = bodies[shot.colmap_camera];
    }
  }
  return shots;
}

// A label for each of a group's shots.
using Labels = std::vector<std::string>;
using Rule = std::function<Labels(const std::vector<Shot>&)>;

// Shots with an empty label join the others if those have one label, and otherwise stay together.
Groups split(const Groups& groups, const Rule& rule) {
  Groups result;
  for (const Group& group : groups) {
    const Labels labels = rule(group.shots);
    std::map<std::string, std::vector<Shot>> parts;
    for (size_t shot = 0; shot < labels.size(); ++shot) {
      parts[labels[shot]].push_back(group.shots[shot]);
    }
    if (parts.size() - parts.count("") <= 1) {
      result.push_back(group);
      continue;
    }
    for (auto& [label, shots] : parts) {
      result.emplace_back(Group{std::move(shots), group.labels}).labels.push_back(label);
    }
  }
  return result;
}

template <typename Label>
Labels labelled(const std::vector<Shot>& shots, const Label& label) {
  Labels labels(shots.size());
  std::ranges::transform(shots, labels.begin(), label);
  return labels;
}

Rule by(std::string Capture::* text) {
  return [text](const std::vector<Shot>& shots) {
    return labelled(shots, [&](const Shot& shot) { return shot.capture.*text; });
  };
}

std::map<std::string, size_t> counts_of(const Labels& labels) {
  std::map<std::string, size_t> counts;
  for (const std::string& label : labels) {
    ++counts[label];
  }
  return counts;
}

// Of those that are not empty, if there are any.
std::string commonest(const Labels& labels) {
  const auto counts = counts_of(labels);
  const auto count_of = [](const auto& entry) { return entry.first.empty() ? 0 : entry.second; };
  return std::ranges::max_element(counts, {}, count_of)->first;
}

std::string size_of(const Shot& shot) {
  return std::to_string(shot.size.width) + "x" + std::to_string(shot.size.height);
}

// Undistorting crops each photo of one lens to a slightly different size.
Labels by_size(const std::vector<Shot>& shots) {
  constexpr double kPlay = 0.03;
  std::vector<const Shot*> firsts;
  return labelled(shots, [&](const Shot& shot) {
    const auto alike = std::ranges::find_if(firsts, [&](const Shot* first) {
      const cv::Size off = first->size - shot.size;
      return std::max(std::abs(off.width), std::abs(off.height)) <=
             kPlay * std::max(shot.size.width, shot.size.height);
    });
    return size_of(alike != firsts.end() ? **alike : *firsts.emplace_back(&shot));
  });
}

bool is_panorama(const std::vector<Shot>& shots) {
  return 2 * std::ranges::count_if(
                 shots,
                 [](const Shot& shot) { return shot.capture.is_panorama || shot.wraps_around; }) >
         std::ssize(shots);
}

// Empty if the model's cameras say nothing of the lenses. COLMAP may be told to give every photo a
// camera, and must give one to every size.
Labels trusted_colmap_cameras(const std::vector<Shot>& shots) {
  Labels labels = labelled(shots, &Shot::colmap_camera);
  const size_t fewest = counts_of(labelled(shots, size_of)).size() == 1 ? 2 : 10;
  auto counts = counts_of(labels);
  const size_t in_model = shots.size() - counts[""];
  size_t trusted = 0;
  for (std::string& label : labels) {
    label = counts[label] >= fewest ? label : "";
    trusted += label.empty() ? 0 : 1;
  }
  return 5 * trusted > 4 * in_model ? labels : Labels();
}

// Tells apart the cameras of a rig that EXIF does not.
Labels by_place_in_rig(const std::vector<Shot>& shots) {
  constexpr size_t kFewestInAFolder = 3;
  constexpr size_t kPlentyInAFolder = 8;
  Labels labels = trusted_colmap_cameras(shots);
  if (labels.empty()) {
    labels = labelled(shots, &Shot::folder);
    auto counts = counts_of(labels);
    // Many small folders are more likely stations or days than cameras.
    const bool are_cameras =
        commonest(by(&Capture::body)(shots)).empty() &&
        shots.size() >= counts.size() * std::min(counts.size(), kPlentyInAFolder);
    for (std::string& label : labels) {
      label = are_cameras && counts[label] >= kFewestInAFolder ? label : "";
    }
    return labels;
  }
  std::map<std::optional<float>, std::set<std::string>> by_focal_length;
  std::map<std::string, std::set<std::string>> by_folder;
  for (size_t shot = 0; shot < shots.size(); ++shot) {
    if (!labels[shot].empty()) {
      by_focal_length[shots[shot].setting.focal_length].insert(labels[shot]);
      by_folder[shots[shot].folder].insert(labels[shot]);
    }
  }
  // COLMAP gives each focal length of a zoom a camera too.
  if (std::ranges::all_of(by_focal_length,
                          [](const auto& ids) { return ids.second.size() == 1; })) {
    return Labels(shots.size());
  }
  for (size_t shot = 0; shot < shots.size(); ++shot) {
    if (const auto& ids = by_folder[shots[shot].folder]; ids.size() == 1) {
      labels[shot] = *ids.begin();
    }
  }
  return labels;
}

Groups bodies_of(std::vector<Shot> shots) {
  const Rule by_medium = [](const auto& some) { return labelled(some, &Shot::medium); };
  Groups groups{{std::move(shots), {}}};
  for (const Rule& rule : {by_medium, Rule(by_size), by(&Capture::body),
                           by(&Capture::serial_number), Rule(by_place_in_rig)}) {
    groups = split(groups, rule);
  }
  return groups;
}

std::string joined(const std::vector<std::string>& words) {
  std::string text;
  for (const std::string& word : words) {
    text += (text.empty() || word.empty() ? "" : " ") + word;
  }
  return text;
}

std::string focal_length_of(const LensSetting& setting) {
  std::ostringstream text;
  if (setting.focal_length) {
    text << *setting.focal_length << "mm";
  }
  return text.str();
}

std::string aperture_of(const LensSetting& setting) {
  std::ostringstream text;
  if (setting.aperture) {
    text << "f/" << std::setprecision(2) << std::exp2(-*setting.aperture / 2);
  }
  return text.str();
}

// One vignetting.
struct Optics {
  Group group;
  LensSetting setting;
  size_t body, lens;  // numbers that only tell them apart
};

std::vector<Optics> optics_of(const Groups& bodies) {
  std::vector<Optics> all;
  for (size_t body = 0; body < bodies.size(); ++body) {
    for (const Group& lens : split({bodies[body]}, by(&Capture::lens))) {
      std::vector<LensSetting> settings(lens.shots.size());
      if (!is_panorama(lens.shots)) {
        std::ranges::transform(lens.shots, settings.begin(), &Shot::setting);
      }
      settings = pooled(std::move(settings));
      std::map<LensSetting, std::vector<Shot>> pools;
      for (size_t shot = 0; shot < settings.size(); ++shot) {
        pools[settings[shot]].push_back(lens.shots[shot]);
      }
      const size_t number = all.size();
      for (auto& [setting, shots] : pools) {
        auto& labels =
            all.emplace_back(Optics{{std::move(shots), lens.labels}, setting, body, number})
                .group.labels;
        if (pools.size() > 1) {
          labels.insert(labels.end(), {focal_length_of(setting), aperture_of(setting)});
        }
      }
    }
  }
  std::ranges::sort(all, {}, [](const Optics& optics) { return optics.group.shots[0].input; });
  return all;
}

// COLMAP's camera if the photos share one, or else what EXIF says, and the size.
std::string plain_name(const Optics& optics) {
  const std::vector<Shot>& shots = optics.group.shots;
  const std::string kind = shots[0].medium == "float" ? "float" : "";
  auto ids = counts_of(labelled(shots, &Shot::colmap_camera));
  ids.erase("");
  if (ids.size() == 1 && ids.begin()->second > 1) {
    return joined({ids.begin()->first, kind});
  }
  return joined({commonest(by(&Capture::body)(shots)), commonest(by(&Capture::lens)(shots)),
                 focal_length_of(optics.setting), commonest(labelled(shots, size_of)), kind});
}

// Cameras whose plain names are the same get what sets them apart.
Labels names_of(const std::vector<Optics>& all) {
  Labels names(all.size());
  std::ranges::transform(all, names.begin(), plain_name);
  auto counts = counts_of(names);
  std::map<std::string, int> uses;
  for (size_t camera = 0; camera < all.size(); ++camera) {
    std::string& name = names[camera];
    if (counts[name] > 1) {
      for (const std::string& label : all[camera].group.labels) {
        name = name.find(label) == std::string::npos ? joined({name, label}) : name;
      }
    }
    while (++uses[name] > 1) {
      name += " (" + std::to_string(uses[name]) + ")";
    }
  }
  return names;
}

// Ties each setting of a lens to those near it, and finds the narrowest aperture at its focal
// length.
void relate_settings(const std::vector<Optics>& all, PhotoSet& set) {
  constexpr float kFurthestTie = 1.6F;
  for (int32_t camera = 0; camera < std::ssize(all); ++camera) {
    const LensSetting& own = all[camera].setting;
    std::optional<float> narrowest = own.aperture;
    for (int32_t other = 0; other < std::ssize(all); ++other) {
      if (all[other].lens != all[camera].lens) {
        continue;
      }
      const LensSetting& setting = all[other].setting;
      if (const float distance = distance_between(own, setting);
          other < camera && distance <= kFurthestTie) {
        set.ties.push_back({other, camera, distance});
      }
      if (setting.focal_length == own.focal_length && setting.aperture &&
          setting.aperture < narrowest) {
        narrowest = setting.aperture;
        set.cameras[camera].stopped_down = other;
      }
    }
  }
}

}  // namespace

std::vector<int32_t> group_by_camera(const std::vector<Input>& inputs,
                                     const std::vector<CameraHints>& hints, PhotoSet& set) {
  const std::vector<Optics> all = optics_of(bodies_of(shots_of(inputs, hints)));
  const Labels names = names_of(all);
  std::vector<int32_t> cameras(inputs.size());
  std::map<size_t, int32_t> first_of_body;
  for (int32_t camera = 0; camera < std::ssize(all); ++camera) {
    const std::vector<Shot>& shots = all[camera].group.shots;
    const auto [first, is_first] = first_of_body.emplace(all[camera].body, camera);
    set.cameras.push_back({.name = names[camera],
                           .is_linear = shots[0].medium == "float",
                           .has_vignetting = !is_panorama(shots),
                           .same_body = is_first ? std::nullopt : std::optional(first->second)});
    for (const Shot& shot : shots) {
      cameras[shot.input] = camera;
    }
  }
  relate_settings(all, set);
  return cameras;
}

}  // namespace onepass::tool
