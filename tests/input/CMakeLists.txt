shoal_test(input LABELS sanitize USES shoal_data_headers nlohmann_json::nlohmann_json ZLIB::ZLIB)
target_sources(input_test PRIVATE ../reference/recording.cpp)
