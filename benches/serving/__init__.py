"""`replaydb serve` beside Reverb and a buffer in a Ray actor, with clients in other processes."""
