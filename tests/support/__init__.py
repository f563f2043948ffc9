"""What the tests share: real worker processes, commands, small models and their oracle."""
