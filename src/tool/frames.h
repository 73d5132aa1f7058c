// Turning videos into frames, which are then inputs like any other.
#pragma once

#include <string>
#include <vector>

#include "tool/inputs.h"

namespace onepass::tool {

// Replaces each input that is a whole video. The frames of clip.mp4 are clip_000012.jpg and so on,
// by their numbers in the video, so a name means one picture at any --fps.
void take_frames(std::vector<Input>& inputs, Report& report);

// "clip" for "clip_000012". Empty if it is not a frame's stem.
std::string prefix_of_frame(const std::string& stem);

// A run at another --fps leaves frames that this one does not replace. `outputs` has each input's
// name within `folder`.
void warn_of_other_frames(const std::vector<Input>& inputs,
                          const std::vector<std::filesystem::path>& outputs,
                          const std::filesystem::path& folder, Report& report);

}  // namespace onepass::tool
