"""One HTML page about one run or several. It needs no JAX to write, and no network to open."""
