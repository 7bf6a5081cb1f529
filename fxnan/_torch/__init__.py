"""Every use of private PyTorch API, and every version difference."""
