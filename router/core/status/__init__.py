"""Reading the router's state. Nothing here changes it."""
