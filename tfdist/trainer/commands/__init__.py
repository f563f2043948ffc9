"""The commands. Each settles what it can before TensorFlow loads."""
