"""What memsave does to a step: the report, the verdict on a whole run, and the plot."""
