shoal_test(reference USES nlohmann_json::nlohmann_json)
