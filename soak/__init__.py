"""The long trials behind `make soak`. The ordinary tests run a few seconds of each."""
