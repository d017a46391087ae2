"""Runs of cheap ops as Inductor's kernels. Each is one more op to the planner and the tape."""
