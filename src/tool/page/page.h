// The HTML report of `correct` and `fit`. It gathers facts as JSON; the scripts in web/ draw them.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tool/fitting.h"
#include "tool/look/correction.h"
#include "tool/page/facts.h"
#include "tool/page/page_file.h"

namespace onepass::tool {

// With --no-report it does nothing. Threads may add different photos at once.
class Page {
 public:
  // `inputs` must outlive it. `stem` is as for PageFile.
  Page(const Options& options, const std::vector<Input>& inputs, std::filesystem::path stem);

  // Each takes an input's index.
  void add_before(int32_t index, const Photo& photo);
  void add_after(int32_t index, const Photo& photo, const Outcome& outcome);

  // In place of `add_after`, for a run that corrects no photo: it corrects the thumbnails.
  void preview(const Correction& correction);

  // `fitted` is null if the calibration came from a file.
  void write(const calibration::Calibration& calibration, const FittedPhotos* fitted,
             Report& report);

 private:
  struct Entry {
    Photo thumbnail;  // as it was taken, until it has been corrected
    ShownPhoto shown;
  };

  const std::vector<Input>* inputs_;
  std::string title_;
  std::optional<PageFile> file_;
  std::vector<Entry> entries_;
  int side_;
  bool is_preview_ = false;
};

}  // namespace onepass::tool
