# Puts the report's HTML, style and scripts into the program, as one string.
function(onepass_embed_page target)
  set(web "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/web")
  file(GLOB scripts CONFIGURE_DEPENDS "${web}/*.js")  # in order of name
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
    "${web}/page.html" "${web}/page.css" ${scripts})
  set(SCRIPT "")
  foreach(script IN LISTS scripts)
    file(READ "${script}" text)
    string(APPEND SCRIPT "${text}\n")
  endforeach()
  file(READ "${web}/page.css" STYLE)
  file(READ "${web}/page.html" html)
  set(RUN "@RUN@")  # filled in by each run
  string(CONFIGURE "${html}" PAGE @ONLY)
  configure_file("${CMAKE_CURRENT_FUNCTION_LIST_DIR}/template.cpp.in" page_template.cpp @ONLY)
  target_sources(${target} PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/page_template.cpp")
endfunction()

find_package(JPEG REQUIRED)
onepass_embed_page(onepass-isp)
target_link_libraries(onepass-isp PRIVATE JPEG::JPEG)
