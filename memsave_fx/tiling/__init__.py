"""Running a region in tiles: how a dimension flows, finding regions, and the loop."""
