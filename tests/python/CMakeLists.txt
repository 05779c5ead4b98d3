shoal_pytest(python)
