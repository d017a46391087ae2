"""The passes, which offer the planner other ways to run nodes: swaps, tiles and fused groups."""
