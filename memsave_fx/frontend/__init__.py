"""From a model to an fx graph, and from the many spellings of an op to one."""
