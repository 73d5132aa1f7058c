// Where paths lead. The file system decides that, and never their spelling.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <utility>

namespace onepass::tool {

// A device and an inode, which all of a file's names and links share.
using FileIdentity = std::pair<uint64_t, uint64_t>;

std::optional<FileIdentity> identity_of(const std::filesystem::path& file);

// The folder that this will be once its missing parts are made, with no links and no "..".
std::filesystem::path resolved_folder(const std::filesystem::path& folder);

// Both must exist.
bool is_inside(const std::filesystem::path& file, const std::filesystem::path& folder);

}  // namespace onepass::tool
