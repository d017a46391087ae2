"""All that concerns Inductor: finding runs of cheap ops, and compiling them."""
