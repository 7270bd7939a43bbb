"""Groups and dead letters. The store holds them, and memory only what is about to go out."""
