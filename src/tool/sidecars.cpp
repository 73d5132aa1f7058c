#include "tool/sidecars.h"

#include <map>
#include <set>

#include "tool/file_kinds.h"
#include "tool/files/mapped_file.h"
#include "tool/machine.h"
#include "tool/names.h"
#include "tool/output_names.h"
#include "tool/pending_file.h"

namespace onepass::tool {
namespace {

namespace fs = std::filesystem;

// Ratings, poses and georeferences. Overviews and thumbnails would show the old pixels, and an
// editor's recipe would change the new ones.
bool stays_true(const std::string& suffix) {
  static const std::set<std::string> kSuffixes{".xmp", ".prj",  ".aux.xml", ".wld",
                                               ".tfw", ".tifw", ".tiffw",   ".jgw",
                                               ".jpw", ".jpgw", ".pgw",     ".pngw"};
  return kSuffixes.contains(lower_case(suffix));
}

struct Source {
  fs::path relative;
  // By its photos' names and stems: whether one of that name is written in its own format.
  std::map<std::string, bool> owners;
};

// By the folder that they are in.
std::map<fs::path, Source> sources_of(const std::vector<Input>& inputs,
                                      std::optional<Format> format) {
  std::map<fs::path, Source> sources;
  for (const Input& input : inputs) {
    if (!input.is_skipped) {
      Source& source = sources[fs::absolute(input.path).parent_path()];
      source.relative = input.relative.parent_path();
      for (const fs::path& name : {input.path.filename(), input.path.stem()}) {
        source.owners[name] |= !is_converted(input, format);
      }
    }
  }
  return sources;
}

// Whether to carry it. Nothing if it is no sidecar.
std::optional<bool> verdict_on(const fs::directory_entry& entry, const Source& source) {
  const fs::path name = entry.path().filename();
  std::error_code error;
  if (is_picture_name(name) || source.owners.contains(name) || entry.file_size(error) == 0 ||
      error) {
    return std::nullopt;
  }
  for (const std::string owner : {name.stem(), name.stem().stem()}) {
    if (const auto found = source.owners.find(owner); found != source.owners.end()) {
      return found->second && stays_true(name.string().substr(owner.size()));
    }
  }
  return std::nullopt;
}

void copy_sidecar(const fs::path& from, const fs::path& to, const std::string& name,
                  Report& report) {
  try {
    const MappedFile file(from);
    if (PendingFile(to, file.content(), from, {}).take_free_name()) {
      report.wrote(as_text(to));
    } else if (fs::is_empty(to) || !have_same_bytes(from, to)) {
      report.notice(name, "the output folder has another file of this name, which is kept");
    }
  } catch (const std::exception& error) {
    report.skip(name, message_of(error));
  }
}

}  // namespace

void carry_sidecars(const std::vector<Input>& inputs, std::optional<Format> format,
                    const fs::path& folder, Report& report) {
  std::set<std::string> left;
  for (const auto& [place, source] : sources_of(inputs, format)) {
    std::error_code unlisted;  // as for one photo in a folder that may only be entered
    for (const auto& entry : fs::directory_iterator(place, unlisted)) {
      const fs::path relative = source.relative / entry.path().filename();
      if (const auto is_carried = verdict_on(entry, source); is_carried == true) {
        copy_sidecar(entry.path(), folder / relative, as_text(relative), report);
      } else if (is_carried == false) {
        left.insert(as_text(relative));
      }
    }
  }
  if (!left.empty()) {
    report.warn(
        "these lie beside the photos, and are not copied since they may not suit the "
        "outputs: " +
        listed({left.begin(), left.end()}));
  }
}

}  // namespace onepass::tool
