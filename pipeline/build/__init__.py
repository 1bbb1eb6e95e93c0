"""Stage 5: lowers the graph, plans memory, merges weights, compiles, and writes the .kiln."""
