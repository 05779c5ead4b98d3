shoal_test(ops LABELS sanitize)
# Every element that the suite draws or compares passes through this file.
set_source_files_properties(tensor.cpp PROPERTIES COMPILE_OPTIONS -O2)
