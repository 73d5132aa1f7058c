# onepass::json: the headers of nlohmann's JSON library. Nothing is downloaded. They come from the
# nlohmann-json wheel, which pip puts into its build environment, or else from the system.

onepass_wheel_folder(wheel_folder nlohmann_json include)

# Not cached, since pip's build environment is gone by the next build.
find_path(ONEPASS_JSON_INCLUDE_DIR nlohmann/json.hpp HINTS ${wheel_folder} NO_CACHE)
if(NOT ONEPASS_JSON_INCLUDE_DIR)
  message(FATAL_ERROR "onepass needs the headers of nlohmann's JSON library, 3.9 or later. Install "
    "the system's package (nlohmann-json3-dev on Debian and Ubuntu) or, for a build with pip, run "
    "`pip install nlohmann-json`. To use another copy, set ONEPASS_JSON_INCLUDE_DIR to the folder "
    "that holds nlohmann/json.hpp.")
endif()

add_library(onepass::json INTERFACE IMPORTED)
target_include_directories(onepass::json INTERFACE "${ONEPASS_JSON_INCLUDE_DIR}")
