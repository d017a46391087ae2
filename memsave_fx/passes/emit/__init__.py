"""Applying the chosen candidates to a graph."""
