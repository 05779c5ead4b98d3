shoal_test(nn USES nlohmann_json::nlohmann_json)
