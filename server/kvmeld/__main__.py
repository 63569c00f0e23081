"""`python -m kvmeld`, which is how launchers such as accelerate's start a program."""

from kvmeld.cli.main import main

if __name__ == "__main__":
    main()
