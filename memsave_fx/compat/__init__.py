"""What ties the package to a release of torch: its private names, and its switches."""
