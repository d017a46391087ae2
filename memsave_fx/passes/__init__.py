"""Passes from graph to graph: one file for each swap rule, and the pass that applies them."""
