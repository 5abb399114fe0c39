from fedids.cli.main import main

main()
