"""Will it fit? All that a training run holds, worked out on a machine that need not hold it."""
