"""What `accelerate` recognises, and the calls that replace it."""
