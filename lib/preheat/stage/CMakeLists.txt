# The library that links LibTorch: capture/ and stage/.
