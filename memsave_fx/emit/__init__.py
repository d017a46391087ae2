"""From a graph and a plan to the module that runs."""
