# The plug-in for NVIDIA GPUs. It is built if CUDA, cuDNN and NCCL are all found, and is loaded at run time.
find_package(CUDAToolkit 13.0 QUIET)
if(NOT CUDAToolkit_FOUND)
  return()
endif()
set(cuda_libraries "")
foreach(name IN ITEMS cublasLt cudart cudnn nccl nvrtc)
  find_library(SHOAL_${name}_LIBRARY ${name} HINTS ${CUDAToolkit_LIBRARY_DIR})
  list(APPEND cuda_libraries ${SHOAL_${name}_LIBRARY})
endforeach()
find_library(SHOAL_CUDA_DRIVER cuda HINTS ${CUDAToolkit_LIBRARY_DIR}/stubs)
find_path(SHOAL_CUDNN_INCLUDE cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_path(SHOAL_NCCL_INCLUDE nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
set(lacking ${cuda_libraries} ${SHOAL_CUDA_DRIVER} ${SHOAL_CUDNN_INCLUDE} ${SHOAL_NCCL_INCLUDE})
list(FILTER lacking INCLUDE REGEX "-NOTFOUND$")
if(lacking)
  message(WARNING "CUDA is here, but the GPU plug-in is left out for want of: ${lacking}. "
    "Install cuDNN 9 and NCCL, or pass -DSHOAL_CUDA=OFF.")
  return()
endif()

add_library(shoal_cuda_headers INTERFACE)
target_include_directories(shoal_cuda_headers SYSTEM INTERFACE
  ${CUDAToolkit_INCLUDE_DIRS} ${SHOAL_CUDNN_INCLUDE} ${SHOAL_NCCL_INCLUDE})

# NVRTC compiles the kernels at run time, so their text goes into the plug-in.
set(folder ${PROJECT_SOURCE_DIR}/src/backend/cuda)
file(GLOB kernel_files CONFIGURE_DEPENDS ${folder}/kernels/*.cuh)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${kernel_files})
set(KERNEL_FILES "")
foreach(path IN LISTS kernel_files)
  cmake_path(GET path STEM name)
  file(READ ${path} text)
  string(APPEND KERNEL_FILES "  if (name == \"${name}\") return R\"cuh(${text})cuh\";\n")
endforeach()
configure_file(${folder}/kernel_files.cpp.in ${PROJECT_BINARY_DIR}/kernel_files.cpp @ONLY)

add_library(shoal_cuda MODULE ${PROJECT_BINARY_DIR}/kernel_files.cpp)
add_dependencies(plugins shoal_cuda)
shoal_layer(backend/cuda INTO shoal_cuda ABOVE comm USES shoal_cuda_headers)
target_link_libraries(shoal_cuda PRIVATE shoal shoal_backend_cuda_headers ${cuda_libraries} ${SHOAL_CUDA_DRIVER})
target_link_options(shoal_cuda PRIVATE -Wl,--no-undefined)
# The stub of the driver is only for linking, so its folder must not be searched at run time.
set_target_properties(shoal_cuda PROPERTIES
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN;${CUDAToolkit_LIBRARY_DIR}")

file(GLOB frontend_hints ${PROJECT_SOURCE_DIR}/.cache/venv/cuda/lib/*/site-packages/include)
find_path(SHOAL_CUDNN_FRONTEND_INCLUDE cudnn_frontend.h HINTS ${frontend_hints})
if(SHOAL_CUDNN_FRONTEND_INCLUDE)
  target_include_directories(shoal_backend_cuda SYSTEM PRIVATE ${SHOAL_CUDNN_FRONTEND_INCLUDE})
  set_source_files_properties(${folder}/attention.cpp PROPERTIES
    COMPILE_DEFINITIONS CUDNN_FRONTEND_SKIP_JSON_LIB COMPILE_OPTIONS -O1)
else()
  set_source_files_properties(${folder}/attention.cpp PROPERTIES HEADER_FILE_ONLY ON)
  message(WARNING "The GPU plug-in will have no flash attention: cuDNN's front end is missing. "
    "Build with make, or set SHOAL_CUDNN_FRONTEND_INCLUDE to the folder of cudnn_frontend.h.")
endif()
