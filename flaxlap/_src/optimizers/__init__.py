"""Natural gradients: exact ones, and K-FAC."""
