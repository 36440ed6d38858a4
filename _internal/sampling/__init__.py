"""The parts of the sampler. decoding.py is the page to read first."""
