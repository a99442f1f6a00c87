"""What trained models need around the encoder: audio input and front ends."""
