"""Group, batch, layer and RMS norm."""
