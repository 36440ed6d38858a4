"""The parts of a `Job`, and the steps by which job.py settles them."""
