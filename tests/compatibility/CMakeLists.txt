shoal_pytest(compatibility)
