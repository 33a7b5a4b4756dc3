"""What the package does, in its own terms: options in, events out, over a `Backend`."""
