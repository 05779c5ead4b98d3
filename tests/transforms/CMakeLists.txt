shoal_test(transforms LABELS sanitize USES shoal_base_headers nlohmann_json::nlohmann_json)
