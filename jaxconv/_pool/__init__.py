"""Max and average pooling, which only `accelerate` reaches."""
