"""Limits on a process or a card, the optimizer's part of a step, and offloading."""
