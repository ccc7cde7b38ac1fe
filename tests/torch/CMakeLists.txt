# The tests that link LibTorch.
