"""The encoders: their parameters, under upstream's names, and the order of their ops."""
