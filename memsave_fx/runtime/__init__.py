"""What carries a plan out: the step's scope, the tape, the regions and the caches."""
