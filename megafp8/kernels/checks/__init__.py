"""What each operation accepts, and the comparison of a kernel with its definition."""
