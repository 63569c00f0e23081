"""Worker processes hold the models, so that the HTTP process holds none."""
