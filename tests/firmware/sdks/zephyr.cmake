# The part of Zephyr's build that a module meets, after its documentation: flags come from one interface target.
# The test gives MODULE, FLAGS and the CONFIG_ variables.
add_library(zephyr_interface INTERFACE)
target_compile_options(zephyr_interface INTERFACE ${FLAGS} -Os -ffreestanding -Wall -Werror)

macro(zephyr_library_named name)
  set(ZEPHYR_CURRENT_LIBRARY ${name})
  add_library(${name} STATIC "")
  set_property(GLOBAL APPEND PROPERTY ZEPHYR_LIBS ${name})
  target_link_libraries(${name} PUBLIC zephyr_interface)
endmacro()

function(zephyr_library_sources first)
  target_sources(${ZEPHYR_CURRENT_LIBRARY} PRIVATE ${first} ${ARGN})
endfunction()

function(zephyr_include_directories)
  target_include_directories(zephyr_interface INTERFACE ${ARGV})
endfunction()

function(zephyr_compile_definitions)
  target_compile_definitions(zephyr_interface INTERFACE ${ARGV})
endfunction()

zephyr_library_named(app)
if(MODULE)
  set(ZEPHYR_CURRENT_MODULE_DIR "${MODULE}")
  add_subdirectory("${MODULE}" modules/models)
  unset(ZEPHYR_CURRENT_MODULE_DIR)
endif()

file(WRITE "${CMAKE_BINARY_DIR}/empty.c" "")
add_executable(firmware "${CMAKE_BINARY_DIR}/empty.c")
get_property(libraries GLOBAL PROPERTY ZEPHYR_LIBS)
target_link_libraries(firmware ${FLAGS} -Wl,--whole-archive ${libraries} -Wl,--no-whole-archive)
