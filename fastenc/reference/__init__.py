"""Each op's definition in plain PyTorch. This is also the CPU path and the training path."""
