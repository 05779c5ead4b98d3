shoal_test(input LABELS sanitize USES nlohmann_json::nlohmann_json ZLIB::ZLIB)
target_sources(input_test PRIVATE ../reference/recording.cpp)
