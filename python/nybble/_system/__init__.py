"""What the package does in one way on Linux and in another on macOS or Windows."""
