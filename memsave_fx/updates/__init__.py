"""The optimizer's part of a step: accumulating, clipping and updating, in an order that fits."""
