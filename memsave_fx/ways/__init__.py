"""The ways in: the backend, `rewrite`, `step` and `attach`, and `explain` for each of them."""
