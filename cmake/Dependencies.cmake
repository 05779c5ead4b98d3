find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(hwy REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(tomlplusplus REQUIRED)
find_package(utf8cpp REQUIRED)
find_package(ZLIB REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

# oneDNN's own package file asks for OpenCL's headers, which the CPU back end has no use for.
find_path(SHOAL_DNNL_INCLUDE oneapi/dnnl/dnnl.h REQUIRED)
find_library(SHOAL_DNNL_LIBRARY dnnl REQUIRED)
add_library(shoal::dnnl UNKNOWN IMPORTED)
set_target_properties(shoal::dnnl PROPERTIES
  IMPORTED_LOCATION ${SHOAL_DNNL_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${SHOAL_DNNL_INCLUDE})
