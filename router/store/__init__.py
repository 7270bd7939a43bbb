"""Where groups and their messages live: the schema, its statements, and the database under them."""
