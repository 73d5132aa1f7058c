#include "tool/outputs.h"

#include <unistd.h>

#include "tool/calibration_file.h"
#include "tool/error.h"
#include "tool/file_kinds.h"
#include "tool/files/mapped_file.h"
#include "tool/lut.h"
#include "tool/pending_file.h"

namespace onepass::tool {
namespace {

namespace fs = std::filesystem;

constexpr const char* kIsInput = " is an input, which is never overwritten; choose another output";

bool is_named(const fs::path& file) { return fs::exists(fs::symlink_status(file)); }

bool is_own_output(const fs::path& file, OutputKind kind) {
  try {
    if (kind == OutputKind::kPhoto) {
      return describe(file).passes > 0;
    }
    if (kind == OutputKind::kCalibration) {
      return read_calibration(file).names_images;
    }
    if (kind == OutputKind::kPage) {
      return MappedFile(file).content().starts_with(kPageStart);
    }
    return MappedFile(file).content().find(kCubeComment) != std::string_view::npos;
  } catch (const std::exception&) {
    return false;  // even a damaged file may be somebody's only copy
  }
}

bool is_copy_of(const fs::path& file, const fs::path& source) {
  return !source.empty() && access(file.c_str(), R_OK) == 0 &&
         fs::file_size(file) == fs::file_size(source) && have_same_bytes(file, source);
}

[[noreturn]] void refuse_second_use(const fs::path& file) {
  stop<Conflict>("two photos would both be written to ", file.string(), "; rename one");
}

}  // namespace

Outputs::Outputs(const Options& options, const std::vector<Input>& inputs)
    : force_(options.force), photos_(options.photos) {
  for (const Input& input : inputs) {
    protect(input.path);
    sources_.insert(input.path);
  }
  protect(options.calibration);
  std::error_code no_model;
  for (const auto& entry : fs::recursive_directory_iterator(
           options.colmap, fs::directory_options::skip_permission_denied, no_model)) {
    const fs::path stem = entry.path().stem();
    if (stem == "cameras" || stem == "images" || stem == "points3D") {
      protect(entry.path());
    }
  }
}

void Outputs::protect(const fs::path& file) {
  if (const auto identity = identity_of(file)) {
    inputs_.insert(*identity);
  }
}

bool Outputs::is_among_photos(const fs::path& file) const {
  return !photos_.empty() && is_inside(file, photos_);
}

Outputs::Occupant Outputs::replaceable(const Destination& output, const fs::path& place) const {
  const std::string name = output.file.string();
  const auto identity = identity_of(place);
  if (!identity || !fs::is_regular_file(place)) {
    stop<Conflict>(name, " exists, and is not a plain file");
  }
  if (inputs_.contains(*identity)) {
    stop<Conflict>(name, kIsInput);
  }
  if (written_.contains(*identity)) {  // as where the file system ignores letter case
    refuse_second_use(output.file);
  }
  const bool is_own = fs::is_empty(place) || is_own_output(place, output.kind);
  if (!is_own && !is_copy_of(place, output.source)) {
    // The search passes over an output folder among the photos, but it may hold originals.
    stop<Conflict>(name, is_picture_name(place) && is_among_photos(place)
                             ? kIsInput
                             : " exists, and onepass-isp replaces only its own outputs, even with "
                               "--force; move it, or choose another output");
  }
  if (!force_) {
    stop<Conflict>(name, " exists; pass --force to replace it");
  }
  return is_own ? Occupant::kEarlierOutput : Occupant::kCopyOfSource;
}

void Outputs::claim(const Destination& output) {
  const fs::path name = output.file.filename();
  if (name.empty() || name == "." || name == "..") {
    stop<Conflict>(output.file.string(), " names a folder, where a file is wanted");
  }
  fs::path folder = resolved_folder(fs::absolute(output.file).parent_path());
  const fs::path place = folder / name;
  if (!claimed_.insert(place).second) {
    refuse_second_use(output.file);
  }
  while (!is_named(folder)) {
    folder = folder.parent_path();
  }
  if (!fs::is_directory(folder) || access(folder.c_str(), W_OK) != 0) {
    stop<Conflict>(folder.string(), " is not a folder that can be written to");
  }
  if (is_named(place) && replaceable(output, place) == Occupant::kEarlierOutput) {
    has_earlier_outputs_ = true;
  }
}

void Outputs::write(const Destination& output, std::string_view content) {
  PendingFile pending(output.file, content, output.source,
                      output.source.empty() ? Readers::of_all(sources_, output.file) : Readers());
  const std::scoped_lock lock(naming_);
  if (!pending.take_free_name()) {
    // A photo that was left alone is a plain copy. Only the outputs beside it tell it from a second
    // original.
    if (replaceable(output, output.file) == Occupant::kCopyOfSource && !has_earlier_outputs_ &&
        is_among_photos(output.file) && MappedFile(output.file).content() != content) {
      stop<Conflict>(output.file.string(), kIsInput);
    }
    pending.replace();
  }
  if (const auto identity = identity_of(output.file)) {
    written_.insert(*identity);
  }
}

}  // namespace onepass::tool
