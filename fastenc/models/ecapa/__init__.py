"""SpeechBrain's ECAPA-TDNN."""
