"""`python -m tileway`."""

from tileway.cli import main

if __name__ == "__main__":
    main()
