# The part of ESP-IDF's build that a component meets, after its documentation. The test gives COMPONENT_DIR.
set(ESP_PLATFORM 1)

# ESP-IDF first runs each component's file as a script, where no command that makes a target exists.
if(CMAKE_SCRIPT_MODE_FILE)
  macro(idf_component_register)
    set_property(GLOBAL PROPERTY is_registered TRUE)
    return()
  endmacro()
  include("${COMPONENT_DIR}/CMakeLists.txt")
  get_property(is_registered GLOBAL PROPERTY is_registered)
  if(NOT is_registered)
    message(FATAL_ERROR "The component did not register.")
  endif()
  return()
endif()

execute_process(
  COMMAND "${CMAKE_COMMAND}" "-DCOMPONENT_DIR=${COMPONENT_DIR}" -P "${CMAKE_CURRENT_LIST_FILE}" RESULT_VARIABLE status)
if(status)
  message(FATAL_ERROR "The component's file is no script.")
endif()

macro(project)
  message(FATAL_ERROR "ESP-IDF has its own project(), which a component must not call.")
endmacro()

function(idf_component_register)
  cmake_parse_arguments(given "" "" "SRCS;INCLUDE_DIRS" ${ARGN})
  add_compile_options(-Og -Wall -Wextra -Werror=all)
  add_library(__idf_models STATIC ${given_SRCS})
  target_include_directories(__idf_models PUBLIC ${given_INCLUDE_DIRS})
  set(COMPONENT_LIB __idf_models PARENT_SCOPE)
endfunction()

add_subdirectory("${COMPONENT_DIR}" esp-idf/models)
