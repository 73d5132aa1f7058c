// Describes a blob by histograms of the gradients around it, as RootSIFT does.
#pragma once

#include "tool/tracks/blobs.h"
#include "tool/tracks/descriptors.h"

namespace onepass::tool {

// The commonest direction of the gradients, times the blob's scale. It turns and grows with the
// picture.
cv::Point2f axis_of(const ScaleSpace& space, const Blob& blob);

Descriptor descriptor_of(const ScaleSpace& space, const Blob& blob, cv::Point2f axis);

}  // namespace onepass::tool
