from serviced_sched.cli.main import main

main()
