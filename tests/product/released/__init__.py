"""Programs that are written for release 0.3.0, and run on its code. Do not modernise them."""
