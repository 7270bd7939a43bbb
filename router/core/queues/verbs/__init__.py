"""What a caller may ask of the engine that has to wait for the store."""
