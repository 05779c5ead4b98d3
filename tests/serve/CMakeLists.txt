shoal_test(serve LABELS sanitize USES nlohmann_json::nlohmann_json)
