"""What differs between devices: their speeds, and their generators."""
