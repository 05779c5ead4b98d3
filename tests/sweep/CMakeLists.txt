shoal_test(sweep LABELS sanitize)
