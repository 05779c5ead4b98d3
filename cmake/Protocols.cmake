# Generates the code of every protocol, which tools that read the sources need first.
add_custom_target(protocols)

# shoal_protocol(<name> <file.proto>)
#
# Compiles a gRPC protocol into the library. A layer that uses shoal_<name>_protocol can include <name.pb.h>.
function(shoal_protocol name file)
  set(folder ${PROJECT_BINARY_DIR}/protocols)
  cmake_path(ABSOLUTE_PATH file)
  cmake_path(GET file PARENT_PATH home)
  set(sources ${folder}/${name}.pb.cc ${folder}/${name}.grpc.pb.cc)
  file(MAKE_DIRECTORY ${folder})
  add_custom_command(
    OUTPUT ${sources} ${folder}/${name}.pb.h ${folder}/${name}.grpc.pb.h
    COMMAND protobuf::protoc -I ${home} --cpp_out=${folder} --grpc_out=${folder}
      --plugin=protoc-gen-grpc=${SHOAL_GRPC_PLUGIN} ${file}
    DEPENDS ${file})
  add_custom_target(shoal_${name}_code DEPENDS ${sources})
  add_dependencies(protocols shoal_${name}_code)

  add_library(shoal_${name}_protocol OBJECT ${sources})
  add_dependencies(shoal_${name}_protocol shoal_${name}_code)
  target_include_directories(shoal_${name}_protocol SYSTEM PUBLIC ${folder})
  target_link_libraries(shoal_${name}_protocol PUBLIC protobuf::libprotobuf PkgConfig::SHOAL_GRPC)
  target_link_libraries(shoal PRIVATE shoal_${name}_protocol)
endfunction()
