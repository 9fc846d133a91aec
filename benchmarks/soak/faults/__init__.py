"""The scenarios. Each causes a fault, proves that it happened, and names the bound that applies."""
