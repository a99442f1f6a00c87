"""Adoption inside ESPnet and SpeechBrain. A host is imported only once its own models are in use."""

from fastenc.hosts.conversion import accelerate, restore
from fastenc.hosts.patching import patch, unpatch

__all__ = ["accelerate", "patch", "restore", "unpatch"]
