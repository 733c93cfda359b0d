"""Maps a function over a batch, a chunk at a time."""
