// The small copies of a picture that its file holds. They must show the new picture too.
#pragma once

#include <opencv2/core.hpp>
#include <span>
#include <string>

namespace onepass::tool {

cv::Mat shrunk(const cv::Mat& samples, cv::Size size);

// 8-bit RGB for the screen. Floats are taken as linear light.
cv::Mat preview_of(const cv::Mat& samples, cv::Size size);

// Overwrites a JPEG with one that is no longer, so that nothing around it moves. It leaves bytes
// that are no JPEG, and zeros if there is no room.
void renew_preview(std::span<char> jpeg, const cv::Mat& samples);

// A thumbnail that is no JPEG, or that finds no room, is removed.
void renew_exif_thumbnail(std::string& block, const cv::Mat& samples);

void renew_photoshop_thumbnail(std::span<char> resources, const cv::Mat& samples);

}  // namespace onepass::tool
