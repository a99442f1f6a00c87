"""BEATs: from a waveform to one token per patch of its spectrogram."""
