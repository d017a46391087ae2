"""The `memsave-fx` command."""
