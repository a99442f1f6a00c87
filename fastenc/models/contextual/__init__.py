"""ESPnet's contextual block Transformer."""
