"""The swap rules, a file each."""
