shoal_test(train LABELS sanitize USES nlohmann_json::nlohmann_json)
