# Builds the model with @{compilers}. The library goes with the bundle's @{name}.h and weights.bin.
#
#     cmake -S src -B build && cmake --build build       a static library, or on Windows a DLL
#     cmake -S src -B build -DBUILD_SHARED_LIBS=ON       a shared one
#     cmake -S src -B build -DKILN_THREADS=OFF           without threads
#
# Or, in a project of your own: add_subdirectory(BUNDLE/src @{name}), and link with kiln::@{name}.
cmake_minimum_required(VERSION 3.18)
project(kiln_@{name} C)

option(KILN_THREADS "Run on several threads" ON)
get_filename_component(BUNDLE "${CMAKE_CURRENT_SOURCE_DIR}/.." ABSOLUTE)

set(RUNTIME @{runtime_files})
set(MODEL @{model_files})
set(LIBRARIES @{libraries})

# Only the model's code is built for the target, so that the runtime can refuse a CPU that would not run it.
@{rules}
add_library(kiln_@{name}_objects OBJECT ${MODEL} ${RUNTIME})
target_include_directories(kiln_@{name}_objects PRIVATE . runtime)
# The code relies on NaN and infinities, so a project's own -ffast-math is undone.
target_compile_options(kiln_@{name}_objects PRIVATE -fno-fast-math @{flags} $<$<CONFIG:>:-O2>)
if(KILN_THREADS)
    find_package(Threads REQUIRED)
    list(APPEND LIBRARIES Threads::Threads)
else()
    target_compile_definitions(kiln_@{name}_objects PRIVATE KILN_NO_THREADS)
endif()

if(WIN32)
    add_library(kiln_@{name} SHARED $<TARGET_OBJECTS:kiln_@{name}_objects>)
    set_target_properties(kiln_@{name} PROPERTIES PREFIX "" IMPORT_PREFIX "" IMPORT_SUFFIX .lib)
elseif(BUILD_SHARED_LIBS)
    add_library(kiln_@{name} SHARED $<TARGET_OBJECTS:kiln_@{name}_objects>)
else()
    # The objects are merged into one that shows only the API, so that a program can link several models.
    separate_arguments(GIVEN_FLAGS NATIVE_COMMAND "${CMAKE_C_FLAGS}")
    if(CMAKE_C_COMPILER_TARGET)
        list(APPEND GIVEN_FLAGS --target=${CMAKE_C_COMPILER_TARGET})
    endif()
    if(NOT APPLE) # Apple's linker hides the symbols itself.
        set(HIDE COMMAND ${CMAKE_OBJCOPY} --localize-hidden whole.o)
    endif()
    add_custom_command(
        OUTPUT whole.o
        COMMAND ${CMAKE_C_COMPILER} ${GIVEN_FLAGS} -r -nostdlib -o whole.o $<TARGET_OBJECTS:kiln_@{name}_objects>
        ${HIDE}
        DEPENDS kiln_@{name}_objects $<TARGET_OBJECTS:kiln_@{name}_objects>
        COMMAND_EXPAND_LISTS VERBATIM)
    add_library(kiln_@{name} STATIC whole.o)
endif()
set_target_properties(kiln_@{name} PROPERTIES OUTPUT_NAME @{name} LINKER_LANGUAGE C)
target_include_directories(kiln_@{name} INTERFACE "${BUNDLE}")
target_link_libraries(kiln_@{name} PRIVATE ${LIBRARIES})
add_library(kiln::@{name} ALIAS kiln_@{name})
