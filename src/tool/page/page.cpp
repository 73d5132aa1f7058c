#include "tool/page/page.h"

#include <utility>

#include "tool/names.h"
#include "tool/page/facts.h"
#include "tool/page/template.h"
#include "tool/page/thumbnail.h"

namespace onepass::tool {
namespace {

// A file's name may hold "</script>". In JSON a "<" can only be inside a string, which reads the
// escape as the same character.
std::string html_around(std::string_view json) {
  const size_t place = kPageTemplate.find(kRunPlaceholder);
  std::string html = std::string(kPageStart) + "\n";
  html.reserve(html.size() + kPageTemplate.size() + json.size());
  html += kPageTemplate.substr(0, place);
  for (size_t next = json.find('<'); next != std::string_view::npos; next = json.find('<')) {
    html.append(json.substr(0, next)).append("\\u003c");
    json.remove_prefix(next + 1);
  }
  html += json;
  html += kPageTemplate.substr(place + kRunPlaceholder.size());
  return html;
}

}  // namespace

Page::Page(const Options& options, const std::vector<Input>& inputs, std::filesystem::path stem)
    : inputs_(&inputs),
      title_(as_text(resolved_folder(options.photos).filename())),
      entries_(inputs.size()),
      side_(thumbnail_side(std::ssize(inputs))) {
  if (options.writes_report) {
    file_.emplace(options, inputs, std::move(stem));
  }
}

void Page::add_before(int32_t index, const Photo& photo) {
  if (file_) {
    entries_[index].thumbnail = thumbnail_of(photo, side_);
    entries_[index].shown.before =
        shown_as_text(entries_[index].thumbnail, (*inputs_)[index].description);
  }
}

void Page::add_after(int32_t index, const Photo& photo, const Outcome& outcome) {
  if (file_) {
    Entry& entry = entries_[index];
    entry.shown.after = shown_as_text(thumbnail_of(photo, side_), (*inputs_)[index].description);
    entry.shown.outcome = outcome;
    entry.thumbnail = {};
  }
}

void Page::preview(const Correction& correction) {
  is_preview_ = true;
  for (int32_t index = 0; file_ && index < std::ssize(entries_); ++index) {
    if (const Input& input = (*inputs_)[index]; !input.is_skipped) {
      Photo photo = std::move(entries_[index].thumbnail);
      photo.origin = new_origin(Format::kPng, photo.pixels.size(), {}, input.description.profile);
      const Outcome outcome = correction.correct(input.name, photo);
      add_after(index, photo, outcome);
    }
  }
}

void Page::write(const calibration::Calibration& calibration, const FittedPhotos* fitted,
                 Report& report) {
  if (!file_) {
    return;
  }
  Run run{title_, is_preview_, report.as_json(), &calibration, fitted, {}};
  for (size_t index = 0; index < entries_.size(); ++index) {
    if (const Input& input = (*inputs_)[index]; !input.is_skipped) {
      run.photos.emplace_back(std::move(entries_[index].shown)).input = &input;
    }
  }
  file_->write(html_around(facts_as_json(std::move(run))), report);
}

}  // namespace onepass::tool
