cmake_minimum_required(VERSION 3.20)
project(workbench_native LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Each folder is one module of workbench._native. None links against libtorch.
foreach(module tree buffers)
  file(GLOB sources CONFIGURE_DEPENDS ${module}/*.cpp)
  pybind11_add_module(${module} NO_EXTRAS ${sources})
  target_link_libraries(${module} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  install(TARGETS ${module} DESTINATION workbench/_native)
endforeach()
