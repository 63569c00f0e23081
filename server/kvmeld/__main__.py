from kvmeld.cli.main import main

main()
