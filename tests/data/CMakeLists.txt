shoal_test(data LABELS sanitize USES ZLIB::ZLIB)
