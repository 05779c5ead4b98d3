# Every worker of one job runs all of these tests, in step with the others.
shoal_test(job LAUNCHER shoal_cli launch -n 3 --)
add_dependencies(job_test shoal_cli)
