// The calibration file, as docs/calibration.md describes it.
#pragma once

#include <cstdint>

#include "onepass/calibration/calibration.h"
#include "onepass/calibration/document.h"

namespace onepass::calibration {

inline constexpr int kFileVersion = 1;
// A million images take about 330 MiB, which leaves room for long names.
inline constexpr int64_t kMaxImages = 1'000'000;
inline constexpr int64_t kMaxFileBytes = int64_t{512} << 20;

// For a writer, before it starts on the work.
void check_image_count(int64_t images);

// For whoever handles the text, before parsing it and before storing it.
void check_file_size(int64_t bytes);

// Takes PPISP's ppisp_params.json too.
Calibration read_document(const Value& document);

// Refuses whatever read_document would.
Value write_document(const Calibration& calibration);

}  // namespace onepass::calibration
