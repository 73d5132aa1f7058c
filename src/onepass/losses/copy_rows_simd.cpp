#include "onepass/losses/copy_rows_simd.h"

#include <cstring>

#include "onepass/core/lanes.h"

namespace onepass::losses {

template <CpuIsa kIsa>
void CopyLoops<kIsa>::copy_segment(const RowCopy& copy, Segment segment) {
  const int64_t from = copy.source_row(segment.line);
  const int64_t to = copy.destination_row(segment.line);
  if (to < 0) {
    return;
  }
  const float scale = copy.scale_of(segment.line);
  with_element_type(copy.destination.dtype, [&]<typename To>(To) {
    To* destination = copy.destination.row<To>(to) + segment.start;
    if (from < 0) {
      std::memset(destination, 0, segment.length * sizeof(To));
      return;
    }
    with_element_type(copy.source.dtype, [&]<typename From>(From) {
      const From* source = copy.source.row<From>(from) + segment.start;
      for_each_lanes(segment.length, [&]<typename V>(const V&, int offset, auto count) {
        (V::load(source + offset, count) * scale).store(destination + offset, count);
      });
    });
  });
}

template struct CopyLoops<kThisIsa>;

}  // namespace onepass::losses
