// What `correct` does to one photo.
#pragma once

#include <map>
#include <string>

#include "tool/files/photo.h"
#include "tool/look/choice.h"
#include "tool/look/harm.h"

namespace onepass::tool {

struct Outcome {
  // False if it has 8 bits and no value would move by more than one level, which is less than
  // compressing it again would move them. Its pixels are then as they were.
  bool is_changed = false;
  float stops = 0;  // the change of exposure, at the centre of its vignetting
  Harm harm{};
};

// Any thread may call any of it.
class Correction {
 public:
  // `calibration` must outlive it. Of the options, only the reference matters.
  Correction(const calibration::Calibration& calibration, const Options& options);

  [[nodiscard]] bool has(const std::string& name) const { return looks_.has(name); }

  // These throw for a name that the calibration lacks.
  [[nodiscard]] int64_t group_of(const std::string& name) const;
  [[nodiscard]] float stops_of(const std::string& name) const;

  // In place, at the photo's own depth and in its own colour space. The pixels may be a smaller
  // copy of the whole frame. It adds to the photo's notices.
  Outcome correct(const std::string& name, Photo& photo) const;

 private:
  Looks looks_;
  std::map<int64_t, calibration::Look> wanted_;  // for each group
  bool is_color_managed_;
};

}  // namespace onepass::tool
