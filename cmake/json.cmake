# onepass::json: the headers of nlohmann's JSON library. Nothing is downloaded. They come from the
# nlohmann-json wheel, which pip puts into its build environment, or else from the system.

set(wheel_folder "")
if(Python_EXECUTABLE)
  # Importing the wheel's module would need a further package.
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c [[
from importlib.util import find_spec
if spec := find_spec("nlohmann_json"):
    print(spec.submodule_search_locations[0] + "/include", end="")
]]
    OUTPUT_VARIABLE wheel_folder COMMAND_ERROR_IS_FATAL ANY)
endif()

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
