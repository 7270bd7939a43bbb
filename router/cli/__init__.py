"""The commands: `slot-router` and `routerctl`."""
