"""replaydb beside other replay buffers. `docs/performance.md` has the method and the figures."""
