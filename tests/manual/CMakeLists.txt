shoal_pytest(manual)
