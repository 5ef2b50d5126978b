"""What both ops share."""
