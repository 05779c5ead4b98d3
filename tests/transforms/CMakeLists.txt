shoal_test(transforms LABELS sanitize)
