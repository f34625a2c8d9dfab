from sentmill.cli.main import main

main()
