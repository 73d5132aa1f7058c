# A folder inside an installed Python package, or nothing. The package is not imported, since that
# would need its own dependencies.
function(onepass_wheel_folder result package folder)
  set(found "")
  if(Python_EXECUTABLE)
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c [[
import sys
from importlib.util import find_spec
if spec := find_spec(sys.argv[1]):
    print(spec.submodule_search_locations[0], sys.argv[2], sep="/", end="")
]] ${package} ${folder}
      OUTPUT_VARIABLE found COMMAND_ERROR_IS_FATAL ANY)
  endif()
  set(${result} "${found}" PARENT_SCOPE)
endfunction()
