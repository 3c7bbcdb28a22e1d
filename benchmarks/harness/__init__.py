"""What the parts share: options, operands, timing, peers and stored results."""
